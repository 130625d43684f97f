"""An environment, opened from the settings that `eval`, `optimize` and `train agent` share."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..._loading import load_named
from ...envs import Adapter, Arena, Briefing, Limits, Policy, Server, Task, Tasks, Trajectory
from ...errors import BadRequestError
from ...protocol.wire import show
from ...types import SamplingParams
from ..parts.chat import ChatSettings
from ..parts.scope import shared
from ..parts.settings import option

POLICY = "A base model, a checkpoint, or https://HOST/v1#MODEL."


@dataclass(frozen=True, kw_only=True)
class GymConfig(ChatSettings):
    env: str = option(about="The URL of an OpenEnv server.", free=True)
    skill: Path | None = option(None, "Markdown for the system prompt, or optimize's best_briefing.json.", free=True)
    system_prompt: str = option("", "Goes before the environment's instructions, unless --skill has its own.")
    difficulty: int | None = option(None, "Given to reset. Default: none is.")
    reset: str = option("{}", "More arguments of reset, as a JSON object.")
    shared_tasks: bool = option(False, "Let the splits share openings, as in a game that always begins alike.")
    adapter: str | None = option(None, "FILE.py:CLASS, which renders observations and parses actions.")
    max_turns: int = option(8, "Of an episode.", low=1)
    max_tokens: int = option(128, "Of a turn.", low=1)
    pass_reward: float = option(1.0, "Success, where the environment does not report it.", low=-1e30)
    timeout: float = option(60.0, "Seconds for the environment to answer.", low=0.01, high=1e6, free=True)
    concurrency: int = option(64, "Episodes at once, within the server's capacity.", low=1, high=1024, free=True)
    seed: int = option(0, "Fixes the samples.", high=2**32)


class Gym:
    def __init__(self, config: GymConfig) -> None:
        self._config, self.briefing = config, briefing_of(config, config.skill)
        adapter = load_named(config.adapter, "adapter", "FILE.py:CLASS or MODULE:CLASS") if config.adapter else Adapter
        extra = _arguments(config.reset)
        # A sweep's runs queue for the server's sessions together.
        server = shared((Server, config.env, config.timeout), lambda: Server(config.env, config.timeout))
        self.tasks, limits = Tasks(server, extra), Limits(config.max_turns, config.concurrency, config.pass_reward)
        self.arena = Arena(server, self.tasks.at("train", 0, config.difficulty), limits, adapter)
        if not config.shared_tasks:
            self.arena.keep_splits_apart(self.tasks, config.difficulty)

    def play(
        self,
        policy: Policy,
        tasks: Sequence[Task],
        samples: int = 1,
        temperature: float = 0,
        round: int = 0,
        briefing: Briefing | None = None,
        training: bool = False,
    ) -> list[list[Trajectory]]:
        """Each `round` has seeds of its own. Greedy episodes are never trained on."""
        seed = self._config.seed << 24 | round
        params = SamplingParams(max_tokens=self._config.max_tokens, temperature=temperature, seed=seed)
        params = replace(params, skip_draws=not (training and temperature))
        policy = policy.native() if self.arena.adapter.native else policy
        return self.arena.play(policy, briefing or self.briefing, tasks, samples, params)


def require_a_turn(episodes: Sequence[Trajectory]) -> None:
    if not any(side.turns or side.broke for episode in episodes for side in episode.sides.values()):
        raise BadRequestError(f"the model could not take a first turn in any episode: {episodes[0].error}")


def briefing_of(config: GymConfig, skill: Path | None) -> Briefing:
    briefing = Briefing.read(skill) if skill else Briefing()
    return replace(briefing, system_prompt=briefing.system_prompt or config.system_prompt)


def _arguments(text: str) -> Task:
    try:
        arguments = json.loads(text)
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise BadRequestError(f"reset is {show(text)}; it must be a JSON object")
    if "seed" in arguments:
        raise BadRequestError("reset cannot fix the seed, which is what tells one task from another")
    return arguments
