"""The two sources of episodes for `eval` and `train agent`: an environment, and a user's own agent."""

import hashlib
import re
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import ClassVar, Protocol

from ...chat import Renderer
from ...clients.sampling import SamplingClient
from ...clients.service import ServiceClient
from ...data import Data
from ...envs import Served, Task, Trajectory, open_policy
from ...envs.tasks import Split
from ...errors import BadRequestError
from ...flags import flag_name
from ...models import context_length
from ...protocol.wire import show
from ..parts.settings import option
from .gym import Gym, GymConfig, briefing_of

Play = Callable[[Sequence[Task], int, float, int], list[list[Trajectory]]]
"""From tasks, the episodes of each, a temperature and a round, to the episodes. Each round has seeds of its own."""
POLICY = "policy"
"""The name of the run that starts from `--model`."""
_DEFAULTS = {"max_turns": (8, 32), "max_tokens": (128, 1024), "timeout": (60.0, 600.0)}
"""With an environment, and with an agent."""


@dataclass(frozen=True, kw_only=True)
class SourceConfig(GymConfig):
    env: str = option("", "The URL of an OpenEnv server.", free=True)
    agent: str = option("", "In place of --env, your own agent: FILE.py:FUNCTION, or a command.", free=True)
    data: Data | None = option(None, "The agent's tasks, one in each row.", free=True)
    eval_data: Data | None = option(None, "Its held-out tasks, in place of a split column or a share.", free=True)
    column: tuple[str, ...] = option((), "NAME=YOURS reads a column of theirs as split, id or one that --reward needs.")
    encoding: str | None = option(None, "Of those files. Default: UTF-8, or what a byte-order mark says.")
    role: tuple[str, ...] = option((), "NAME is a role that --model plays, and NAME=MODEL one of a frozen model.")
    reward: tuple[str, ...] = option((), "[WEIGHT:]SOURCE scores the agent's answer, as in train grpo.")
    rubric: str | None = option(None, "FILE.py:NAME of a Rubric that scores the agent's answer.")
    judge_question: str = option("Is the reply helpful, correct and to the point?", "A judge's yes is the score.")
    failure_reward: float | None = option(
        None, "For an agent that fails on a reply. Default: 0, or twice the lowest reward if that is less.", low=-1e30
    )
    max_turns: int = option(None, "Of an episode. Default: 8, or 32 calls for each role of an agent.", low=1)
    max_tokens: int = option(None, "Of a turn. Default: 128, or 1024 for an agent.", low=1)
    timeout: float = option(
        None, "Seconds. Default: 60 for an environment's answer, or 600 for an agent's episode.", 0.01, 1e6, free=True
    )

    _for_env: ClassVar[tuple[str, ...]] = ("skill", "system_prompt", "difficulty", "reset", "shared_tasks", "adapter")
    _for_agent: ClassVar[tuple[str, ...]] = (
        *("data", "eval_data", "column", "encoding", "role"),
        *("reward", "rubric", "judge_question", "failure_reward"),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.env) == bool(self.agent):
            raise BadRequestError("give either --env or --agent")
        ours, others = ("--agent", self._for_env) if self.agent else ("--env", self._for_agent)
        for each in fields(self):
            if each.name in others and getattr(self, each.name) not in (each.default, ()):
                raise BadRequestError(f"{flag_name(each.name)} does not apply with {ours}")
        if self.agent and not (self.data or self.eval_data):
            raise BadRequestError("--agent needs a file of tasks; give --data")
        for name, defaults in _DEFAULTS.items():
            if getattr(self, name) is None:
                object.__setattr__(self, name, defaults[bool(self.agent)])
        names = [*self.own_roles, *(pair.partition("=")[0] for pair in self._given_roles() if "=" in pair)]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise BadRequestError(f"there are two roles named {show(repeated[0])}")
        if bad := [each for each in self._given_roles() if not re.fullmatch(r"[^\s=]+(=.+)?", each)]:
            raise BadRequestError(f"the role {show(bad[0])} must be NAME or NAME=MODEL")

    @property
    def own_roles(self) -> list[str]:
        """Those that `model` plays."""
        return [name for name in self.role if "=" not in name] or ["agent"]

    @property
    def frozen_roles(self) -> dict[str, str]:
        return dict(pair.split("=", 1) for pair in self.role if "=" in pair)

    def _given_roles(self) -> Sequence[str]:
        return self.role


class TaskSet(Protocol):
    def count(self, split: Split, wanted: int) -> int: ...

    def at(self, split: Split, index: int, difficulty: int | None = None) -> Task: ...

    def first(self, split: Split, count: int, difficulty: int | None = None) -> list[Task]: ...


class Source(ExitStack):
    tasks: TaskSet
    digests: dict[str, str]
    """Of what a resumed run must have unchanged."""

    @abstractmethod
    def named(self, model: str, skill: Path | None) -> Play:
        """With a base model, a checkpoint or an endpoint."""

    @abstractmethod
    def in_training(self, samplers: Mapping[str, SamplingClient], renderer: Renderer) -> Play:
        """With the weights of `POLICY`, whose renderer is given, and of each role that has a run of its own."""

    def prepare(self, hardest: Task) -> dict[str, bytes]:
        """Raises if training would be refused this task. Returns the files to keep with a run."""
        return {}


class Environment(Source):
    def __init__(self, config: SourceConfig, service: ServiceClient | None) -> None:
        super().__init__()
        self._config, self._service, self._gym = config, service, Gym(config)
        self._system = self._gym.briefing.text(self._gym.arena.adapter).encode(errors="replace")
        self.tasks, self.digests = self._gym.tasks, {"system prompt": hashlib.sha256(self._system).hexdigest()}
        self.digests["skill"] = self._gym.briefing.digest()  # It also covers what is fetched for each task.

    def named(self, model: str, skill: Path | None) -> Play:
        policy = open_policy(self._service, model, self._config.renderer)
        briefing = self._gym.briefing if skill == self._config.skill else briefing_of(self._config, skill)
        return partial(self._gym.play, policy, briefing=briefing)

    def in_training(self, samplers: Mapping[str, SamplingClient], renderer: Renderer) -> Play:
        assert self._service
        context = context_length(self._service, samplers[POLICY].get_base_model())
        return partial(self._gym.play, Served(samplers[POLICY], context, lambda _: renderer), training=True)

    def prepare(self, hardest: Task) -> dict[str, bytes]:
        self._gym.arena.check(hardest)
        return {"system_prompt.txt": self._system}
