"""Converts a model's replies to actions, and an environment's observations to text."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ..chat import Message, Tool, as_text
from .calls import call_text, find_call, find_object, signature, type_name
from .session import Observation
from .trajectory import Role

_FENCED = re.compile(r"```(?:[\w+-]*[ \t\r]*\n)?(.*?)(?:```|$)|\A`([^`]+)`\Z", re.S)
_NUMBER = re.compile(r"(?<![\w.])-?(?:\d+(?:,\d{3})*(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?")
_STRUCTURE = re.compile(r"[][{}|]")

NATIVE = "x-native-chat"
"""In an action's schema, it says that each opening's metadata has the `messages` and `tools` to give the model."""
NO_CALL = ""
"""In such a chat, the tool's name in the action for a reply that calls none."""


class Unparsable(Exception):
    """A reply holds no valid action. The policy is shown the message as a warning, and may try again."""


class Adapter:
    """Works from the action's JSON schema, or from the MCP tools. Override any method; threads share an instance."""

    def __init__(self, schema: Mapping[str, Any], tools: Sequence[Mapping[str, Any]] = ()) -> None:
        self.schema, self.tools = schema, {tool["name"]: tool for tool in tools}
        self.fields = {name: about for name, about in schema.get("properties", {}).items() if name != "metadata"}
        needed = [name for name in schema.get("required", ()) if name in self.fields] or list(self.fields)
        self._sole = needed[0] if len(needed) == 1 and not tools else None
        self.native = bool(schema.get(NATIVE))

    def conversation(self, opening: Observation) -> tuple[list[Message], list[Tool]]:
        """The messages and tools of a native chat."""
        return (opening.metadata["messages"], opening.metadata["tools"]) if self.native else ([], [])

    def descriptions(self) -> dict[str, str]:
        """The description of each tool or, without tools, of each field of the action."""
        return {name: about.get("description") or "" for name, about in (self.tools or self.fields).items()}

    def instructions(self, descriptions: Mapping[str, str]) -> str:
        """How to act, for the system prompt."""
        if self.native:
            return ""
        if self.tools:
            lines = [f"- {signature(tool)}: {descriptions[name]}" for name, tool in self.tools.items()]
            return "\n".join(["Reply with one call to one of these tools, and nothing else.", *lines])
        if name := self._sole:
            kind = type_name(self.fields[name], self.schema)
            return f"Reply with only the {name}{f' ({kind})' * (kind != 'string')}. {descriptions[name]}".strip()
        lines = [
            f"- {name} ({type_name(about, self.schema)}{', optional' * (name not in self.schema.get('required', ()))})"
            f": {descriptions[name]}"
            for name, about in self.fields.items()
        ]
        return "\n".join(["Reply with one JSON object, and nothing else. Its fields are:", *lines])

    def render(self, observation: Observation) -> list[tuple[Role, str]]:
        """Metadata may hold the answer, so it is shown only where an observation has no fields at all."""
        fields = dict(observation.fields or observation.metadata)
        warning = fields.pop("warning", None)
        if "tool_name" in fields:
            text = _tool_text(fields["error"] if fields.get("error") else fields.get("result"))
        elif len(fields) == 1:
            text = _text(*fields.values())
        else:
            text = "\n".join(f"{name}: {_text(value)}" for name, value in fields.items() if value not in (None, ""))
        warnings: list[tuple[Role, str]] = [("warning", "\n" * bool(text) + _text(warning))] if warning else []
        return [("env_output", text), *warnings]

    def parse(self, reply: str) -> dict[str, Any]:
        if self.native:
            called = json.loads(reply) if reply else {"name": NO_CALL, "arguments": {}}
            return {"type": "call_tool", "tool_name": called["name"], "arguments": called["arguments"]}
        reply = reply.rpartition("</think>")[2].partition("<think>")[0]
        if self.tools:
            if not (call := find_call(reply, self.tools)):
                raise Unparsable(f"Reply with one call to one of {', '.join(self.tools)}.")
            return {"type": "call_tool", "tool_name": call[0], "arguments": call[1]}
        if not self._sole:
            if (found := find_object(reply)) is None:
                raise Unparsable("Reply with one JSON object.")
            return found
        text = ((fenced[1] or fenced[2] or "") if (fenced := _FENCED.search(reply.strip())) else reply).strip()
        found = find_object(text) if text.startswith("{") else None
        return found if found and self._sole in found else {self._sole: self._value(self._sole, text)}

    def functions(self, descriptions: Mapping[str, str]) -> list[dict[str, Any]]:
        """The tools in OpenAI's form, for a model that calls them natively.

        A native chat has its own, so only those with a new description are given.
        """
        described = (
            {"name": name, "description": descriptions.get(name, ""), "parameters": tool.get("input_schema") or {}}
            for name, tool in self.tools.items()
            if not self.native or descriptions.get(name, "") != (tool.get("description") or "")
        )
        return [{"type": "function", "function": own} for own in described]

    def show(self, action: Mapping[str, Any]) -> str:
        """The plainest reply that gives this action, for worked examples."""
        if self.native:
            call = {"function": {"name": action["tool_name"], "arguments": action["arguments"]}}
            return as_text({"content": "", "tool_calls": [call] * (action["tool_name"] != NO_CALL)})
        if self.tools:
            return call_text(action["tool_name"], action["arguments"])
        return _text(action[self._sole] if self._sole and len(action) == 1 else action)

    def _value(self, name: str, text: str) -> Any:
        kind = type_name(self.fields[name], self.schema)
        if text and ("string" in kind or kind.startswith('"')):
            return text
        try:
            return json.loads(_sole_number(text) if kind in ("integer", "number") else text)
        except (ValueError, RecursionError):
            raise Unparsable(f"Reply with only the {name}.") from None


def _sole_number(text: str) -> str:
    """The JSON of the one number that a sentence names. A list, a board or a choice of numbers names none."""
    if _STRUCTURE.search(text) or len(numbers := set(_NUMBER.findall(text))) != 1:
        raise ValueError("not one number")
    return re.sub(r"^(-?)\.", r"\g<1>0.", numbers.pop().replace(",", ""))


def _text(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _tool_text(result: Any) -> str:
    """MCP wraps a result in blocks of content, and OpenEnv an error in an object."""
    if isinstance(result, dict) and "error_type" in result:
        return f"Error: {result.get('message')}"
    if isinstance(result, dict) and "is_error" in result and isinstance(result.get("content"), list):
        return "\n".join(_text(block.get("text", f"[{block.get('type')}]")) for block in result["content"])
    return _text(result)
