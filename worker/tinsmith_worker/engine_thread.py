"""Runs the engine on its own thread, so that reading the journal and recording results never wait for a pass."""

import asyncio
import logging
import os
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, ParamSpec, TypeVar, overload

from .engine import Engine, SampleJob, SampleResult, TrainJob, TrainResult
from .engine.errors import settle
from .host.allocator import return_freed_memory, reuse_freed_memory

logger = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

QUIET_SHARE = 0.1
"""An idle engine starts a pass once no call has arrived for this fraction of the average pass time."""
MIN_QUIET_SECONDS = 0.003
"""Requests arrive further apart than this, so a shorter wait would add latency and batch nothing."""
MAX_QUIET_SECONDS = 0.015
MAX_PAUSES = 6
REST_SECONDS = 2
"""After this long without work, an engine's thread returns freed memory to the operating system."""


def take_or_rest(work: queue.SimpleQueue[T]) -> T:
    try:
        return work.get(timeout=REST_SECONDS)
    except queue.Empty:
        return_freed_memory()
    return work.get()


class EngineThread:
    """The thread that does all torch arithmetic. A second such thread would start a second OpenMP pool."""

    engine: Engine

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._loaded = False
        self._pass_seconds = 0.0
        """A moving average."""
        self._clock: tuple[float, float | None] = 0.0, None
        """Seconds spent in finished passes, and the start time of the running one.

        Both are in one tuple, so that other threads read them atomically.
        """
        threading.Thread(target=self._loop, name="engine", daemon=True).start()

    async def load(self, make: Callable[[], Engine]) -> None:
        self.engine = await self.call(make)
        reuse_freed_memory()
        self._loaded = True

    def call(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> asyncio.Future[T]:
        """Run a function between two passes."""
        future: Future[T] = Future()

        def run() -> None:
            try:
                settle(future, function(*args, **kwargs))
            except Exception as error:
                settle(future, error)

        self._calls.put(run)
        return asyncio.wrap_future(future)

    @overload
    def submit(self, job: TrainJob) -> asyncio.Future[TrainResult]: ...
    @overload
    def submit(self, job: SampleJob) -> asyncio.Future[SampleResult]: ...
    def submit(self, job: TrainJob | SampleJob) -> asyncio.Future[Any]:
        """Jobs reach the engine in the order of these calls. Cancel the returned future to abort the job."""
        future: Future[Any] = job.future

        def run() -> None:
            try:
                self.engine.submit(job)
            except Exception as error:
                settle(future, error)

        self._calls.put(run)
        return asyncio.wrap_future(future)

    def busy_seconds(self) -> tuple[float, float]:
        """Seconds spent in all passes so far, and seconds spent in the running pass."""
        ended, started = self._clock
        running = 0.0 if started is None else time.perf_counter() - started
        return ended + running, running

    @property
    def _busy(self) -> bool:
        return self._loaded and self.engine.busy

    def _run_waiting_calls(self) -> None:
        for _ in range(self._calls.qsize()):
            self._calls.get()()

    def _gather(self) -> None:
        """Wait briefly for more calls, so that requests that were sent together but arrive spread out share a pass."""
        quiet = min(self._pass_seconds * QUIET_SHARE, MAX_QUIET_SECONDS)
        deadline = time.perf_counter() + (quiet * MAX_PAUSES if quiet >= MIN_QUIET_SECONDS else 0)
        with suppress(queue.Empty):
            while (left := deadline - time.perf_counter()) > 0:
                self._calls.get(timeout=min(quiet, left))()
        self._run_waiting_calls()

    def _loop(self) -> None:
        try:
            while True:
                if not self._busy:
                    take_or_rest(self._calls)()
                    if self._busy:
                        self._gather()
                    continue
                self._clock = self._clock[0], time.perf_counter()
                self.engine.step()
                total, seconds = self.busy_seconds()
                self._clock = total, None
                self._pass_seconds += (seconds - self._pass_seconds) / 8
                if self._busy:
                    self._run_waiting_calls()
        except BaseException:
            # A failed job does not get here. The engine's state may be corrupt, and a restart loses nothing.
            logger.exception("the engine failed")
            os._exit(1)
