"""Rank 0's engine. It is the first replica, and deals work out to all of them, so the worker sees only one engine."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

import torch.distributed as dist

from ...engine import AdamSettings, Engine, SampleJob, TrainJob, TrainState
from ...engine.engine import KvUse
from . import moments
from .batches import Batches
from .remote import Remote
from .routing import SampleRouter

WAIT_SECONDS = 0.002
"""How long a step waits for the other replicas if this one has no work. New jobs are taken only between steps."""


class Dealer(Engine):
    def connect(self, group: dist.ProcessGroup, ranks: Sequence[int]) -> None:
        """Call this once after loading, with the first rank of each other replica."""
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        submit_here = super().submit
        self._remotes = [Remote(group, rank, self._inbox.put, submit_here) for rank in ranks]
        self._replicas = [submit_here, *(remote.submit for remote in self._remotes)]
        self._batches, self._router = Batches(self.budgets, self._replicas), SampleRouter(len(self._replicas))
        self.context_length = min(self.context_length, *(remote.context_length for remote in self._remotes))

    def close(self) -> None:
        """End the other replicas' loops."""
        for remote in self._remotes:
            remote.close()

    def submit(self, job: TrainJob | SampleJob) -> None:
        self._check(job)
        if isinstance(job, TrainJob):
            self._batches.submit(job)
        else:
            self._replicas[self._router.choose(job)](job)

    @property
    def busy(self) -> bool:
        waiting = self._batches.busy or not self._inbox.empty()
        return super().busy or waiting or any(remote.busy(self._sampling_paused) for remote in self._remotes)

    def step(self) -> None:
        """Run one pass here. With a sharded base that is a round, in which every replica may run one."""
        idle = not (super().busy or self.base)
        masks_due = any(remote.awaits_masks for remote in self._remotes)
        self._take_messages(WAIT_SECONDS if idle and not masks_due else 0)
        for remote in self._remotes:
            remote.forward_news(WAIT_SECONDS * idle)
        self._batches.advance()
        if self.base:
            self._tell_all("round", steps=True)
        with self.round():
            if super().busy:
                super().step()
        self._take_messages(0)
        self._batches.advance()
        if not self.busy:
            self._router.drop_finished()

    def optim_step(self, state: TrainState, settings: AdamSettings) -> tuple[TrainState, float]:
        return moments.sharded_step(state, settings, self, self._remotes)

    def spread(self, state: TrainState) -> TrainState:
        return moments.spread(state, self, self._remotes)

    def describe_tables(self) -> dict[str, Any]:
        self._tell_all("round", steps=False)
        with self.round():
            return super().describe_tables()

    def pause_sampling(self, paused: bool) -> None:
        super().pause_sampling(paused)
        self._tell_all("pause", paused=paused)

    def forget(self, version: str) -> None:
        super().forget(version)
        self._tell_all("forget", version=version)

    @property
    def kv_use(self) -> KvUse:
        return KvUse(*map(sum, zip(super().kv_use, *(remote.kv_use for remote in self._remotes), strict=True)))

    @property
    def unheard_seconds(self) -> float:
        if self.base:  # This rank's own step lasts until the round's end.
            return 0.0
        return max(remote.unheard_seconds for remote in self._remotes)

    def _tell_all(self, kind: str, **about: Any) -> None:
        for remote in self._remotes:
            remote.send(kind, **about)

    def _take_messages(self, seconds: float) -> None:
        with suppress(Empty):
            self._inbox.get(timeout=seconds)()
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()
