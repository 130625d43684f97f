"""`tinsmith data prompts`: an environment's training tasks as a file, on which a briefing can be distilled."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tinsmith
from tinsmith.chat import Message
from tinsmith.data.files import writing_rows
from tinsmith.envs import Briefing, Trajectory, open_policy
from tinsmith.envs.trajectory import flatten
from tinsmith.recipes.agents.gym import POLICY, Gym, GymConfig, require_a_turn
from tinsmith.recipes.parts import option


@dataclass(frozen=True, kw_only=True)
class PromptsConfig(GymConfig):
    model: str = option(about=f"Who plays, and so leads to the prompts of later turns. {POLICY}")
    out: Path = option(about="A new JSONL file, with a row for each turn. No row holds --skill.")
    tasks: int = option(512, "How many training tasks, or all if there are fewer.", low=1)
    temperature: float = option(1.0, "Of the turns.")

    @property
    def models(self) -> list[str | None]:
        return [self.model]


def collect(config: PromptsConfig, service: tinsmith.ServiceClient | None) -> dict[str, int]:
    gym, policy = Gym(config), open_policy(service, config.model, config.renderer)
    tasks, written = gym.tasks.first("train", config.tasks, config.difficulty), 0
    with writing_rows(config.out) as write:
        require_a_turn(episodes := flatten(gym.play(policy, tasks, 1, config.temperature)))
        for episode in episodes:
            for row in _rows(gym, Briefing(config.system_prompt), episode):
                write(row)
                written += 1
    return {"episodes": len(episodes), "written": written}


def _rows(gym: Gym, plain: Briefing, episode: Trajectory) -> Iterator[dict[str, Any]]:
    adapter, messages, own = gym.arena.adapter, episode.messages or _chat(episode), ""
    if messages[0]["role"] == "system":  # The chat came with its own, to which the briefing was added.
        told = gym.briefing.text(adapter, gym.briefing.fetch(episode.opening, episode.task))
        own, messages = messages[0]["content"].removesuffix(told).rstrip(), messages[1:]
    system = "\n\n".join(filter(None, [own, plain.text(adapter)]))
    start = [{"role": "system", "content": system}] if system else []
    tools = {"tools": episode.tools} if episode.tools else {}
    turns = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
    actions = sum(segment.role == "action" for sequence in episode.sequences for segment in sequence.segments)
    for place in turns[len(turns) - actions :]:  # Those before came with the task.
        yield {"prompt": [*start, *messages[:place]], **tools}


def _chat(episode: Trajectory) -> list[Message]:
    messages: list[Message] = [{"role": "user", "content": episode.opening}]
    actions = (segment.text for segment in episode.segments if segment.role == "action")
    for action, turn in zip(actions, [*episode.turns, None], strict=False):
        messages += [{"role": "assistant", "content": action}, {"role": "user", "content": turn.answer if turn else ""}]
    return messages
