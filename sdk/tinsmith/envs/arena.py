"""Plays many episodes at once. An environment error ends only its own episode, and is recorded in the trajectory."""

import hashlib
import json
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from ..chat import Tool
from ..systems.waiting import result_of
from ..types import SamplingParams
from .adapters import Adapter, Unparsable
from .briefing import Briefing
from .openings import PROBED, PROBED_APART, draw_own, must_divide, require_apart
from .policies import Policy
from .server import Server
from .session import EnvError, EnvTimeoutError, FatalActionError, InvalidActionError, Observation, Session
from .tasks import Task, Tasks
from .trajectory import Role, Trajectory, Turn


@dataclass(frozen=True)
class Limits:
    max_turns: int = 8
    concurrency: int = 64
    """The most episodes in progress at once. The server's capacity may lower it."""
    pass_reward: float = 1.0
    """The total reward at which an episode succeeds, unless its last observation's metadata has `success`."""


class Arena:
    def __init__(
        self, server: Server, probe: Task, limits: Limits | None = None, adapter: Callable[..., Adapter] = Adapter
    ) -> None:
        """Resets the environment to `probe` once, so that bad arguments fail here and not in every episode."""
        self._server, self._limits = server, limits or Limits()
        fields = server.action_schema.get("properties", {}).keys() - {"metadata", "type"}
        with server.session(probe) as (session, _):
            tools = _tools(session) if fields <= {"tool_name", "arguments"} else []
        self.adapter = adapter(server.action_schema, tools)
        self._divides = False

    def keep_splits_apart(self, tasks: Tasks, difficulty: int | None) -> None:
        """Compare the openings of the splits, and if they share any, give each opening to one split from now on."""

        def alone(task: Task) -> str:
            with self._server.session(task) as (_, first):
                return self._text(first)

        openings = {split: list(map(alone, tasks.first(split, PROBED_APART, difficulty))) for split in PROBED}
        if len(set().union(*openings.values())) > 1:
            with self._server.session(tasks.at("train", 0, difficulty)) as (session, _):
                for split, count in PROBED.items():
                    further = tasks.first(split, count, difficulty)[PROBED_APART:]
                    openings[split] += [self._text(session.reset(task)) for task in further]
        if tasks.are_listed:
            require_apart(openings)
        else:
            self._divides = must_divide(openings)

    def check(self, task: Task) -> None:
        """Raises if the environment refuses to reset to this task."""
        with self._server.session(task):
            pass

    def play(
        self, policy: Policy, briefing: Briefing, tasks: Sequence[Task], samples: int, params: SamplingParams
    ) -> list[list[Trajectory]]:
        """Play `samples` episodes of each task. Each turn's seed derives from `params.seed`, whatever the timing."""
        threads = ThreadPoolExecutor(self._limits.concurrency, "episodes")
        tools = self.adapter.functions(briefing.descriptions(self.adapter))
        try:
            groups = [
                [
                    threads.submit(self._episode, policy, briefing, tools, task, _reseeded(params, place, sample))
                    for sample in range(samples)
                ]
                for place, task in enumerate(tasks)
            ]
            return [[result_of(episode) for episode in group] for group in groups]
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def _episode(
        self, policy: Policy, briefing: Briefing, tools: Sequence[Tool], task: Task, params: SamplingParams
    ) -> Trajectory:
        episode = Trajectory(task)
        try:
            with self._server.session(task) as (session, first):
                first = draw_own(session, task, first, self._text) if self._divides else first
                episode.opening = self._text(first)
                episode.kind = str(first.metadata.get("kind", ""))
                episode.messages, episode.tools = self.adapter.conversation(first)
                system = briefing.text(self.adapter, briefing.fetch(episode.opening, task))
                policy.begin(episode, system, episode.opening)
                while episode.ending == "turns" and len(episode.turns) < self._limits.max_turns:
                    reply = policy.act(episode, _reseeded(params, len(episode.turns)), tools)
                    fits = reply is not None and policy.observe(episode, self._turn(episode, session, reply))
                    if not fits and episode.ending == "turns":
                        episode.ending = "context"
        except EnvError as error:
            episode.ending = "timeout" if isinstance(error, EnvTimeoutError) else "crash"
            episode.error, episode.success = error.message, False
        return episode

    def _turn(self, episode: Trajectory, session: Session, reply: str) -> list[tuple[Role, str]]:
        action: dict[str, Any] | None
        try:
            with _adapting(Unparsable):
                action = self.adapter.parse(reply)
                json.dumps(action)
            observation = session.step(action)
        except (Unparsable, InvalidActionError, FatalActionError) as error:
            if isinstance(error, FatalActionError):
                episode.ending = "invalid"
            action, parts = None, list[tuple[Role, str]]([("warning", f"That is no valid action. {error}")])
        else:
            parts = self._render(observation)
            self._score(episode, observation)
        episode.turns.append(Turn(action, "".join(text for _, text in parts)))
        return parts

    def _render(self, observation: Observation) -> list[tuple[Role, str]]:
        with _adapting():
            return [(role, str(text)) for role, text in self.adapter.render(observation)]

    def _text(self, observation: Observation) -> str:
        return "".join(text for _, text in self._render(observation))

    def _score(self, episode: Trajectory, observation: Observation) -> None:
        episode.reward += observation.reward
        said, scores = observation.metadata.get("success"), observation.metadata.get("scores")
        episode.success = episode.reward >= self._limits.pass_reward - 1e-9 if said is None else bool(said)
        for name, score in scores.items() if isinstance(scores, dict) else ():
            if isinstance(score, int | float) and math.isfinite(score):
                episode.scores[name] = float(score)
        if observation.done:
            episode.ending = "done"


def _tools(session: Session) -> list[dict[str, Any]]:
    try:
        return list(session.step({"type": "list_tools"}).fields.get("tools", ()))
    except InvalidActionError:
        return []


def _reseeded(params: SamplingParams, *stream: int) -> SamplingParams:
    if params.seed is None:
        return params
    return replace(params, seed=int.from_bytes(hashlib.sha256(repr((params.seed, stream)).encode()).digest()[:7]))


@contextmanager
def _adapting(*expected: type[Exception]) -> Iterator[None]:
    """Turn an adapter's unexpected exception into `EnvError`, so that an odd reply ends only its own episode."""
    try:
        yield
    except expected:
        raise
    except Exception as error:
        raise EnvError(f"the adapter raised {type(error).__name__}: {error}") from error
