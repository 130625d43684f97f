"""Plays a chat that the environment gives whole, with tools and calls in the model's own format."""

import json
from collections.abc import Callable, Sequence

from ..chat import Message, Tool
from ..types import SamplingParams
from .trajectory import Role, Segment, Trajectory

Write = Callable[[Trajectory, SamplingParams, Sequence[Tool]], Message | None]
"""Gives the reply to the episode's messages, and adds its segments. None if there is no room for one."""


class Native:
    """A policy whose every turn is one call. A reply with several calls takes as many turns."""

    def __init__(self, write: Write) -> None:
        self._write = write

    def native(self) -> "Native":
        return self

    def begin(self, episode: Trajectory, system: str, task: str) -> None:
        """`system` follows the chat's own system prompt."""
        if system:
            own = [episode.messages.pop(0)["content"]] if episode.messages[0]["role"] == "system" else []
            episode.messages.insert(0, {"role": "system", "content": "\n\n".join([*own, system])})

    def act(self, episode: Trajectory, params: SamplingParams, tools: Sequence[Tool] = ()) -> str | None:
        """The next call as JSON, or nothing once a reply has none. `tools` give new descriptions for the chat's."""
        if not (episode.turns and _unanswered(episode.messages)):
            described = {tool["function"]["name"]: {"description": tool["function"]["description"]} for tool in tools}
            functions = (tool["function"] | described.get(tool["function"]["name"], {}) for tool in episode.tools)
            offered = [{"type": "function", "function": function} for function in functions]
            if (reply := self._write(episode, params, offered)) is None:
                return None
            for place, call in enumerate(reply.get("tool_calls", ()), len(episode.turns)):
                call.setdefault("id", f"call{place:05d}")  # Mistral's templates want nine letters and digits.
            episode.messages.append(reply)
        return json.dumps(calls[0]["function"]) if (calls := _unanswered(episode.messages)) else ""

    def observe(self, episode: Trajectory, parts: Sequence[tuple[Role, str]]) -> bool:
        """The segments get their tokens when the next prompt is written."""
        if calls := _unanswered(episode.messages):
            result = "".join(text for _, text in parts)
            episode.messages.append({"role": "tool", "tool_call_id": calls[0]["id"], "content": result})
            episode.segments += [Segment(*part) for part in parts]
        return True


def _unanswered(messages: Sequence[Message]) -> list[Message]:
    answered = next(count for count, message in enumerate(reversed(messages)) if message["role"] != "tool")
    return list(messages[-1 - answered].get("tool_calls", ())[answered:])
