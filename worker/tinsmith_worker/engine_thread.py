"""Gives the engine a thread of its own, so that reading and recording never wait for a pass."""

import asyncio
import logging
import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, ParamSpec, TypeVar, overload

from .engine import Engine, EngineConfig, SampleJob, SampleResult, TrainJob, TrainResult
from .engine.errors import settle

logger = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")


class EngineThread:
    """All torch arithmetic happens here: a second thread would start a second OpenMP pool."""

    engine: Engine

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._loaded = False
        threading.Thread(target=self._loop, name="engine", daemon=True).start()

    async def load(self, model: str, config: EngineConfig) -> None:
        self.engine = await self.call(Engine.load, model, config)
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
        """Jobs reach the engine in the order of these calls. Cancel the result to free its work."""
        future: Future[Any] = job.future

        def run() -> None:
            try:
                self.engine.submit(job)
            except Exception as error:
                settle(future, error)

        self._calls.put(run)
        return asyncio.wrap_future(future)

    def _loop(self) -> None:
        try:
            while True:
                if not (self._loaded and self.engine.busy):
                    self._calls.get()()
                for _ in range(self._calls.qsize()):
                    self._calls.get()()
                if self._loaded and self.engine.busy:
                    self.engine.step()
        except BaseException:
            # Failed jobs do not get here. The engine's own books are in doubt, and a restart loses nothing.
            logger.exception("the engine failed")
            os._exit(1)
