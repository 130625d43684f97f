"""Sampling and scoring, in step with training or ahead of it through a bounded buffer."""

from collections import Counter
from collections.abc import Callable
from concurrent.futures import ALL_COMPLETED, FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from statistics import fmean

import tinsmith

from ..parts import Run
from .config import RlConfig
from .replies import Group, ask, read
from .rewards import Rewards, remove_length_trend, summarise

MAX_THREADS = 128
MAX_ROUNDS = 3
"""A step skips at most this many batches' worth of groups that `wanted` rejects."""
SPARE = 0.25
"""The share of a step's groups that should be ready beyond its needs, since their arrival varies."""
SHEDDING = 0.5
"""The share of any further surplus by which fewer groups are kept open. More would overshoot."""


@dataclass(frozen=True)
class _Open:
    step: int
    """The training step in which this group's sampling began."""
    sampling: tinsmith.APIFuture[tinsmith.SampleResponse]
    scored: Future[Group]


def next_room(room: float, ready: int, needed: int, least: int, most: int) -> float:
    """How many groups to keep open, given how many were `ready` when a step began. Those that wait only go stale."""
    surplus = ready - needed * (1 + SPARE)
    return min(max(room - surplus * (SHEDDING if surplus > 0 else 1), least), most)


class Rollouts:
    def __init__(self, run: Run, config: RlConfig, trainer: tinsmith.TrainingClient, rewards: Rewards) -> None:
        self._run, self._config, self._trainer, self._rewards = run, config, trainer, rewards
        self._open: dict[int, _Open] = {}
        self._most_open = config.batch_size * (1 + config.steps_ahead)
        self._room, self._needed = float(self._most_open), config.batch_size
        """How many groups are kept open, and how many the last step went through."""
        self._threads = ThreadPoolExecutor(min(self._most_open, MAX_THREADS), "rewards")
        self._published: dict[str, int] = {}
        """The training step in which each version of the in-flight weights was published."""
        # Prompts that were in flight at a checkpoint are sampled again, so none is skipped or trained on twice.
        self._again: list[int] = list(run.state.get("open_positions", ()))
        run.state.setdefault("position", 0)
        run.callback(self._close)

    def take(self, wanted: Callable[[Group], bool] = lambda group: True) -> list[Group]:
        """This step's groups, scored and logged.

        Stale groups and those that `wanted` rejects are replaced by new ones.
        """
        run, config, size = self._run, self._config, self._config.batch_size
        sampler = self._trainer.save_weights_and_get_sampling_client(kind="inflight" if config.inflight else "snapshot")
        if config.inflight:
            self._published[sampler.weight_version] = run.step
        ready = sum(each.scored.done() for each in self._open.values())
        self._room = next_room(self._room, ready, self._needed, 2 * size, self._most_open)
        capacity = min(round(self._room), size * (1 + run.total_steps - run.step))
        limit = config.steps_ahead + 1 if config.max_staleness is None else config.max_staleness
        batch: list[Group] = []
        fresh: list[Group] = []
        staleness: list[int] = []
        dropped = Counter({"stale_groups": 0, "skipped_groups": 0})
        while len(batch) < size:
            while len(self._open) + len(batch) < capacity:
                self._start(sampler)
            # Without `steps_ahead`, wait for all groups, so that the batch does not depend on timing.
            futures = [each.scored for each in self._open.values()]
            done = wait(futures, return_when=FIRST_COMPLETED if config.steps_ahead else ALL_COMPLETED).done
            for position in [at for at, each in self._open.items() if each.scored in done][: size - len(batch)]:
                entry = self._open.pop(position)
                if fmean(own := self._staleness(entry)) > limit:
                    dropped["stale_groups"] += 1
                    continue
                fresh.append(group := entry.scored.result())
                if wanted(group) or dropped["skipped_groups"] >= MAX_ROUNDS * size:
                    batch.append(group)
                    staleness += own
                else:
                    dropped["skipped_groups"] += 1
        self._needed = size + dropped.total()
        run.state["open_positions"] = [*self._open, *self._again]
        run.log(summarise([reply for group in fresh for reply in group]) | dropped | {"staleness": fmean(staleness)})
        if config.length_normalization == "residual":
            remove_length_trend(batch)
        self._log(batch)
        return batch

    def _staleness(self, entry: _Open) -> list[int]:
        """For each of the group's tokens, how many steps ago the weights that drew it were the newest."""
        versions = (version for sample in entry.sampling.result().sequences for version in sample.token_versions)
        return [self._run.step - self._published.get(version, entry.step) for version in versions]

    def _start(self, sampler: tinsmith.SamplingClient) -> None:
        run = self._run
        if self._again:
            position = self._again.pop(0)
        else:
            position, run.state["position"] = run.state["position"], run.state["position"] + 1
        row = run.rows.at(position)
        sampling = ask(sampler, row, self._config.group_size, self._config, (0, position), training=True)

        def score() -> Group:
            self._rewards.score(group := read(row, sampling.result(), run.renderer))
            return group

        self._open[position] = _Open(run.step, sampling, self._threads.submit(score))

    def _log(self, batch: list[Group]) -> None:
        rollouts = [
            tinsmith.Rollout(
                self._run.segments(reply.row, reply.sample),
                reply.reward,
                reply.scores,
                str(index),
                reply.sample.weight_version,
            )
            for index, group in enumerate(batch)
            if index * len(group) < self._config.logged_rollouts
            for reply in group
        ]
        self._run.report.log_rollouts(self._run.step, rollouts)

    def _close(self) -> None:
        for entry in self._open.values():
            entry.sampling.cancel()
        self._threads.shutdown(wait=False, cancel_futures=True)
