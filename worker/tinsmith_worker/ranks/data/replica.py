"""The main loop of every replica but the first. It has one method for each kind of message from rank 0."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import lru_cache, partial
from queue import SimpleQueue
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ...engine import Adapter, Engine, LoraSpec, Moving, Run, SampleJob, TrainJob, TrainState, Weights
from ...engine.errors import settle
from ...engine.lora.adapter import Layout
from ...engine.lora.optimizer import Factors
from ...engine.out_of_memory import DeviceLost, is_out_of_memory
from ...engine_thread import take_or_rest
from .link import CLOSED, LOST, Link, Message
from .masks import FarConstraint, Masks

STATUS_SECONDS = 0.25
RETRY_SECONDS = 0.25
"""How often to try again to place the newer weights of a running sample."""
MOST_LAYOUTS = 64


class Replica:
    def __init__(self, engine: Engine, group: dist.ProcessGroup) -> None:
        self._engine, self._link = engine, Link(group, 0, self._deliver)
        self._inbox: SimpleQueue[Message] = SimpleQueue()
        self._layout = lru_cache(MOST_LAYOUTS)(lambda spec, ranks: Layout(spec, engine.sites, ranks))
        # By the names that rank 0 gives them.
        self._adapters: dict[int, Adapter] = {}
        self._moments: dict[int, Tensor] = {}
        self._jobs: dict[int, TrainJob | SampleJob] = {}
        self._moves: dict[int, tuple[str, int | None]] = {}
        """The version and the adapter that a running sample is yet to move to."""
        self._told, self._moved_at = (False, 0.0), 0.0

    def run(self) -> None:
        """Returns when rank 0 closes the link."""
        self._link.start()
        self._link.send("answer", request=0, outcome=(self._engine.context_length, self._engine.kv_use))
        while True:
            working = self._engine.busy and not self._engine.base  # With a sharded base, rank 0 starts each round.
            if working and self._inbox.empty():
                self._engine.step()
            elif not self._handle(take_or_rest(self._inbox)):
                return self._link.close()
            if self._moves and time.monotonic() - self._moved_at >= RETRY_SECONDS:
                self._make_moves()
            self._tell_status()

    def _handle(self, message: Message) -> bool:
        if message.kind == LOST:
            raise DeviceLost(message.about["cause"])
        if message.kind != CLOSED:
            getattr(self, f"_{message.kind}")(**message.about)
        return message.kind != CLOSED

    def _deliver(self, message: Message) -> None:
        """These two need no engine, and so do not wait for its pass."""
        if message.kind in ("read", "masks"):
            self._handle(message)
        else:
            self._inbox.put(message)

    def _tell_status(self) -> None:
        (was_busy, at), busy, now = self._told, self._engine.busy, time.monotonic()
        if busy != was_busy or now - at >= STATUS_SECONDS or (not busy and self._inbox.empty()):
            self._link.send("status", busy=busy, kv_use=self._engine.kv_use)
            self._told = busy, now

    def _round(self, steps: bool) -> None:
        with self._engine.round():
            if steps and self._engine.busy:
                self._engine.step()

    def _adapter(self, name: int, spec: LoraSpec, ranks: tuple[int, ...], flat: Tensor) -> None:
        self._adapters[name] = Adapter(self._layout(spec, ranks), flat)

    def _drop(self, name: int) -> None:
        self._adapters.pop(name, None)
        self._moments.pop(name, None)

    def _placed(self, name: int) -> Adapter:
        """An adapter moves to the device when a job needs it, so that a lack of memory affects only that job."""
        adapter, device = self._adapters[name], self._engine.model.device
        if adapter.flat.device != device:
            flat = self._engine.place(lambda: adapter.flat.to(device), adapter.flat.nbytes)
            self._adapters[name] = Adapter(adapter.layout, flat)
        return self._adapters[name]

    def _train(self, name: int, adapter: int, tenant: str, **fields: Any) -> None:
        self._start(name, lambda: TrainJob(Run(TrainState(self._placed(adapter)), tenant), **fields))

    def _sample(
        self, name: int, adapter: int | None, moving: str | None, streams: bool, constrained: bool, **fields: Any
    ) -> None:
        def make() -> SampleJob:
            job = SampleJob(adapter=None if adapter is None else self._placed(adapter), **fields)
            if moving is not None:
                job = replace(job, adapter=None, moving=Moving(moving, job.weights))
            if streams:
                job.on_tokens = lambda events: self._link.send("tokens", name=name, events=events)
            if constrained:
                job.constraint = FarConstraint(lambda steps: self._link.send("steps", name=name, steps=steps))
            return job

        self._start(name, make)

    def _start(self, name: int, make: Callable[[], TrainJob | SampleJob]) -> None:
        try:
            self._jobs[name] = job = make()
            self._engine.submit(job)
        except Exception as error:
            self._jobs.pop(name, None)
            if is_out_of_memory(error):
                self._link.send("declined", name=name)
            else:
                self._link.send("ended", name=name, outcome=error)
        else:
            job.future.add_done_callback(partial(self._report, name))

    def _report(self, name: int, future: Future[Any]) -> None:
        job = self._jobs.pop(name)
        if future.cancelled():
            return
        trained = {"gradient": job.run.state.gradient, "seconds": job.seconds} if isinstance(job, TrainJob) else {}
        self._link.send("ended", name=name, outcome=future.exception() or future.result(), **trained)

    def _cancel(self, name: int) -> None:
        if job := self._jobs.get(name):
            job.future.cancel()

    def _move(self, name: int, version: str, adapter: int | None) -> None:
        self._moves[name] = version, adapter
        self._make_moves()

    def _make_moves(self) -> None:
        """As on a single rank, a sample goes on with the weights that it has until there is room for the newer ones."""
        moves, self._moves, self._moved_at = self._moves, {}, time.monotonic()
        for name, (version, adapter) in moves.items():
            if isinstance(job := self._jobs.get(name), SampleJob) and job.moving:
                try:
                    job.moving.latest = Weights(version, None if adapter is None else self._placed(adapter))
                except Exception as error:
                    if is_out_of_memory(error):
                        self._moves[name] = version, adapter
                    else:
                        settle(job.future, error)

    def _masks(self, name: int, masks: Masks) -> None:
        if isinstance(job := self._jobs.get(name), SampleJob) and isinstance(job.constraint, FarConstraint):
            job.constraint.take(masks)

    def _pause(self, paused: bool) -> None:
        self._engine.pause_sampling(paused)

    def _forget(self, version: str) -> None:
        self._engine.forget(version)

    def _hold(self, request: int, name: int, moments: Tensor) -> None:
        def hold() -> None:
            self._moments[name] = self._engine.place(lambda: moments.to(self._engine.model.device), moments.nbytes)

        self._answer(request, hold)

    def _update(
        self, request: int, name: int, before: int | None, weights: Tensor, gradient: Tensor, factors: Factors
    ) -> None:
        def update() -> Tensor | None:
            moments = None if before is None else self._moments[before]
            if (after := self._engine.step_range(weights, gradient, moments, factors)) is None:
                return None
            new_weights, self._moments[name] = after
            return new_weights

        self._answer(request, update)

    def _read(self, request: int, name: int, moment: int, start: int, stop: int) -> None:
        self._answer(request, lambda: self._moments[name][moment, start:stop])

    def _answer(self, request: int, work: Callable[[], Any]) -> None:
        try:
            self._link.send("answer", request=request, outcome=work())
        except Exception as error:
            self._link.send("answer", request=request, outcome=error)
