"""Plays a user's own agent: an episode on the service for each role, and from their records a trajectory."""

import json
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...chat import Renderer
from ...clients.sampling import SamplingClient
from ...clients.service import ServiceClient
from ...envs import Task, Trajectory
from ...envs.trajectory import Ending, flatten
from ...errors import BadRequestError
from ...models import is_endpoint, open_sampler
from ...programs.processes import Exit, Pool
from ...programs.relay import Relay, Traffic
from ...programs.results import NoResult, Result, answer_of, printed_value, result_of
from ...programs.seats import Sampling, Seat, last_prompt
from ...programs.tasks import TaskFile
from ...systems import waiting
from ..parts.config import FileSettings
from ..parts.report import Report
from .grading import Grader
from .sources import POLICY, Play, Source, SourceConfig


@dataclass(frozen=True)
class Player:
    model: SamplingClient | str
    """A sampler, or an endpoint's name."""
    frozen: bool = False
    """A frozen role needs no reward, and keeps the agent's own temperature."""
    trained: bool = False


Cast = Mapping[str, Player]
"""By role. The first role's side stands for the episode."""


class Program(Source):
    tasks: TaskFile

    def __init__(self, config: SourceConfig, service: ServiceClient | None) -> None:
        super().__init__()
        self._config, self._service = config, service
        files = FileSettings(column=config.column)
        self.tasks = TaskFile(config.data, config.eval_data, config.seed, files.columns, config.encoding)
        self.digests = {"task file": self.tasks.digest}
        self._grader = Grader(config, service, self.tasks.records) if config.reward or config.rubric else None
        self._frozen = {role: Player(self._open(model), frozen=True) for role, model in config.frozen_roles.items()}
        with ExitStack() as stack:
            self._pool = stack.enter_context(Pool(config.agent, stack.enter_context(Relay())))
            self.push(stack.pop_all())

    def named(self, model: str, skill: Path | None) -> Play:
        return self._with({POLICY: self._open(model)}, trained=False)

    def in_training(self, samplers: Mapping[str, SamplingClient], renderer: Renderer) -> Play:
        return self._with(samplers, trained=True)

    def _open(self, model: str) -> SamplingClient | str:
        return model if is_endpoint(model) else open_sampler(self._service, model)

    def _with(self, models: Mapping[str, SamplingClient | str], trained: bool) -> Play:
        cast = dict.fromkeys(self._config.own_roles, Player(models[POLICY], trained=trained))
        cast |= {role: Player(model, trained=trained) for role, model in models.items() if role != POLICY}
        cast |= self._frozen

        def play(tasks: Sequence[Task], samples: int, temperature: float, round: int) -> list[list[Trajectory]]:
            threads = ThreadPoolExecutor(self._config.concurrency, "episodes")
            try:
                started = [
                    [threads.submit(self._episode, cast, task, temperature, (round, at, n)) for n in range(samples)]
                    for at, task in enumerate(tasks)
                ]
                groups = [[waiting.result_of(episode) for episode in group] for group in started]
            finally:
                threads.shutdown(wait=False, cancel_futures=True)
            if not round:
                _require_calls(flatten(groups))
            penalise(flatten(groups), self._config.failure_reward)
            return groups

        return play

    def _episode(self, cast: Cast, task: Task, temperature: float, stream: Sequence[int]) -> Trajectory:
        opening = json.dumps(task, ensure_ascii=False)
        sides = {role: Trajectory(task, opening, role=role, frozen=player.frozen) for role, player in cast.items()}
        with ExitStack() as stack:
            with self._pool.process() as process:
                seats = {
                    role: stack.enter_context(self._seat(player, temperature, [*stream, place]))
                    for place, (role, player) in enumerate(cast.items())
                }
                traffic = Traffic({role: seat.upstream for role, seat in seats.items()}, self._config.max_turns)
                ended = process.run(task, traffic, self._config.timeout)
            for role, seat in seats.items():
                seat.fill(sides[role], traffic.exchanges.get(role, []))

        first, *first.others = sides.values()
        overflowed = any(seat.overflowed for seat in seats.values())
        first.ending = "turns" if traffic.out_of_turns else "context" if overflowed else "done"
        ending, error = _mishap(ended, traffic, [seat.lost for seat in seats.values() if seat.lost])
        if not ending:
            try:
                self._pay(sides, self._result(first, ended, traffic))
            except NoResult as problem:
                ending, error = "failed", str(problem)
        if ending == "failed" and all(cast[role].frozen for role in traffic.exchanges):
            ending = "crash"  # It came before any reply.
        for side in sides.values():
            side.ending, side.error = ending or first.ending, error
        first.log = ended.log if ending else ""
        return first

    def _seat(self, player: Player, temperature: float, stream: Sequence[int]) -> Seat:
        seed = int(np.random.default_rng([self._config.seed, *stream]).integers(2**53))
        skip_draws = not (player.trained and temperature)  # Greedy episodes are never trained on.
        params = Sampling(None if player.frozen else temperature, self._config.max_tokens, seed, skip_draws)
        return Seat(player.model, params, self._config.timeout)

    def _result(self, episode: Trajectory, ended: Exit, traffic: Traffic) -> Result:
        value = ended.value if ended.printed is None else printed_value(ended.printed, bool(self._grader))
        scored = [role for role, side in episode.sides.items() if not side.frozen]
        if not self._grader:
            return result_of(value, scored, list(episode.sides))
        chat = last_prompt(traffic.exchanges.get(episode.role, []))
        reward, scores = self._grader.grade(answer_of(value), self.tasks.record(episode.task), episode, chat)
        return Result(dict.fromkeys(scored, reward), None, scores)

    def _pay(self, sides: Mapping[str, Trajectory], result: Result) -> None:
        for role, reward in result.rewards.items():
            side, passed = sides[role], reward >= self._config.pass_reward - 1e-9
            side.reward, side.scores = reward, result.scores
            side.success = passed if result.success is None else result.success


def _mishap(ended: Exit, traffic: Traffic, lost: Sequence[str]) -> tuple[Ending | None, str]:
    """What went wrong, if anything. An agent that fails after a reply is taken to have failed on that reply."""
    if ended.timed_out:
        return "timeout", ended.error
    if lost:
        return "lost", f"the record was lost: {lost[0]}"
    if traffic.faults:  # Even if the agent caught the error, its reward is not the model's doing.
        return "crash", next(iter(traffic.faults.values()))
    if ended.error:
        return "crash" if ended.blameless else "failed", ended.error
    return None, ""


def penalise(episodes: Sequence[Trajectory], failure_reward: float | None) -> None:
    """Where rewards are negative, a failure that scored 0 would be the best way out.

    An episode that broke is not trained on, but would lift the mean reward in the same way.
    """
    for role in episodes[0].sides:
        sides = [episode.sides[role] for episode in episodes]
        worst = min(0.0, *(2 * side.reward for side in sides)) if failure_reward is None else failure_reward
        for side in sides:
            if side.ending == "failed" or side.broke:
                side.reward = worst


def _require_calls(episodes: Sequence[Trajectory]) -> None:
    called = {role for episode in episodes for role, side in episode.sides.items() if side.turns}
    if not called:
        cause = next((f"{each.error}\n{each.log}".strip() for each in episodes if each.error), None)
        advice = "it must make its client without a base URL, so that OPENAI_BASE_URL or ANTHROPIC_BASE_URL applies"
        cause = cause or ("its prompt does not fit the context" if episodes[0].ending == "context" else advice)
        raise BadRequestError(f"the agent got no reply from the model in any episode: {cause}")
    for role in episodes[0].sides.keys() - called:
        Report("agent").say(f"the role {role} was never called; a call names its role as its model", warning=True)
