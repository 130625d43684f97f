"""Rank 0's view of another replica. It takes jobs as an engine does, and resolves their futures."""

import itertools
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ...engine import Adapter, SampleJob, TokenEvent, TrainJob, Weights
from ...engine.engine import KvUse
from ...engine.errors import settle
from ...engine.out_of_memory import DeviceLost
from .link import CLOSED, LOST, Link, Message
from .masks import MaskSource, Steps

TRAIN_FIELDS = "datums", "loss", "config", "backward", "all_logprobs", "first_index", "places"
OUTPUT_FIELDS = "with_entropy", "with_values"
SAMPLE_FIELDS = "prompt", "count", "options", "tenant", "targets"


class Remote:
    """`ask` and `send` are for any thread, and the other methods for the engine's."""

    def __init__(
        self,
        group: dist.ProcessGroup,
        rank: int,
        later: Callable[[Callable[[], None]], None],
        take_back: Callable[[TrainJob | SampleJob], None],
    ) -> None:
        """Waits until the replica has loaded.

        `later` has the engine's thread call a function between two passes. `take_back` is rank 0's own `submit`.
        """
        self._link, self._later, self._numbers = Link(group, rank, self._deliver), later, itertools.count(1)
        self.send, self.close, self._take_back = self._link.send, self._link.close, take_back
        self._adapters: weakref.WeakKeyDictionary[Adapter, int] = weakref.WeakKeyDictionary()
        self._jobs: dict[int, TrainJob | SampleJob] = {}
        self._moving: dict[int, Weights] = {}
        """What each job with moving weights was last sent."""
        self._masks: dict[int, MaskSource] = {}
        self._answers: dict[int, Future[Any]] = {0: (ready := Future[tuple[int, KvUse]]())}
        self._stepping, self._heard_at = False, time.monotonic()
        self._loss: str | None = None
        self._link.start()
        self.context_length, self.kv_use = ready.result()

    def busy(self, paused: bool) -> bool:
        """A replica's engine also needs a step to let go of a job that was cancelled."""
        return self._stepping or any(isinstance(job, TrainJob) or not paused for job in self._jobs.values())

    @property
    def unheard_seconds(self) -> float:
        return time.monotonic() - self._heard_at if self._stepping else 0.0

    def ask(self, kind: str, /, **about: Any) -> Future[Any]:
        self._answers[request := next(self._numbers)] = future = Future[Any]()
        self.send(kind, request=request, **about)
        self._fail_answers()
        return future

    def name(self, owner: object) -> int:
        """A name for something that the replica holds for as long as `owner` lives."""
        name = next(self._numbers)
        weakref.finalize(owner, self.send, "drop", name=name)
        return name

    def submit(self, job: TrainJob | SampleJob) -> None:
        self._jobs[name := next(self._numbers)] = job
        if isinstance(job, TrainJob):
            fields = {field: getattr(job, field) for field in (*TRAIN_FIELDS, *OUTPUT_FIELDS)}
            self.send("train", name=name, adapter=self._adapter(job.run.state.adapter), tenant=job.run.tenant, **fields)
        else:
            weights, fields = job.weights, {field: getattr(job, field) for field in SAMPLE_FIELDS}
            fields |= {"version": weights.version, "adapter": self._adapter(weights.adapter)}
            fields |= {"streams": bool(job.on_tokens), "constrained": bool(job.constraint)}
            self.send("sample", name=name, moving=job.moving and job.moving.name, **fields)
            if job.moving:
                self._moving[name] = weights
            if job.constraint:
                self._masks[name] = MaskSource(job.constraint)
        job.future.add_done_callback(lambda future: future.cancelled() and self._later(partial(self._cancel, name)))

    @property
    def awaits_masks(self) -> bool:
        return any(source.asked for source in self._masks.values())

    def forward_news(self, seconds: float) -> None:
        """Pass on weights that have moved, and the masks that arrive within this time."""
        for name, sent in self._moving.items():
            if isinstance(job := self._jobs[name], SampleJob) and (latest := job.weights) is not sent:
                self._moving[name] = latest
                self.send("move", name=name, version=latest.version, adapter=self._adapter(latest.adapter))
        deadline = time.monotonic() + seconds
        for name, source in self._masks.items():
            if source.asked and (masks := source.collect(max(0, deadline - time.monotonic()))):
                self.send("masks", name=name, masks=masks)

    def _adapter(self, adapter: Adapter | None) -> int | None:
        """Its weights are sent once, before their first use."""
        if adapter is not None and adapter not in self._adapters:
            self._adapters[adapter] = name = self.name(adapter)
            self.send("adapter", name=name, spec=adapter.layout.spec, ranks=adapter.layout.ranks, flat=adapter.flat)
        return None if adapter is None else self._adapters[adapter]

    def _deliver(self, message: Message) -> None:
        """On the link's thread. The engine's own may be waiting for an answer."""
        kind, about = message
        if kind == "answer":
            settle(self._answers.pop(about["request"]), about["outcome"])
        elif kind == "status":
            self._heard_at, self._stepping, self.kv_use = time.monotonic(), about["busy"], about["kv_use"]
        elif kind != CLOSED:
            self._later(partial(getattr(self, f"_{kind}"), **about))
        if kind == LOST:
            self._loss = about["cause"]
            self._fail_answers()

    def _fail_answers(self) -> None:
        """Once the link is lost. That is not an `Exception`, so that no operation is recorded as having failed."""
        with suppress(KeyError):
            while self._loss:
                self._answers.popitem()[1].set_exception(DeviceLost(self._loss))

    def _lost(self, cause: str) -> None:
        raise DeviceLost(cause)

    def _tokens(self, name: int, events: list[TokenEvent]) -> None:
        if isinstance(job := self._jobs.get(name), SampleJob) and job.on_tokens and not job.future.done():
            job.on_tokens(events)

    def _steps(self, name: int, steps: Steps) -> None:
        if source := self._masks.get(name):
            source.take(steps)

    def _ended(self, name: int, outcome: Any, gradient: Tensor | None = None, seconds: float = 0) -> None:
        if (job := self._remove(name)) is None:
            return
        if isinstance(job, TrainJob):
            job.run.state, job.seconds = replace(job.run.state, gradient=gradient), seconds
        future: Future[Any] = job.future
        settle(future, outcome)

    def _declined(self, name: int) -> None:
        """The replica has no room for the job's adapter. Rank 0 has made room for it already, as a single rank does."""
        if job := self._remove(name):
            try:
                self._take_back(job)
            except Exception as error:
                future: Future[Any] = job.future
                settle(future, error)

    def _cancel(self, name: int) -> None:
        if self._remove(name):
            self.send("cancel", name=name)

    def _remove(self, name: int) -> TrainJob | SampleJob | None:
        self._moving.pop(name, None)
        self._masks.pop(name, None)
        return self._jobs.pop(name, None)
