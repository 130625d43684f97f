"""Keeps a checked vLLM server at hand, and gives each job to it or to the engine."""

import asyncio
import logging
import math
import time
from contextlib import AbstractAsyncContextManager, suppress
from pathlib import Path

from tinsmith_store.process.settings import VllmSettings
from tinsmith_store.tables import Model

from ...engine import SampleJob, SampleResult
from ...engine_thread import EngineThread
from ...runs.turns import Turns
from . import reach
from .base import Base
from .client import LostError, UnservedError, VllmError
from .launch import Launch
from .probes import Probes
from .server import Server

logger = logging.getLogger(__name__)

ATTEMPTS = 3
"""A job that has lost vLLM this often may be what kills it."""
LONGEST_PAUSE_SECONDS = 30
TELL_SECONDS = 600
"""The log gives each reason for passing jobs on at most this often."""


class VllmSampler:
    def __init__(self, settings: VllmSettings, thread: EngineThread, model: Model, ranks: int) -> None:
        """Raises `VllmError` if vLLM cannot sample for this engine."""
        self._settings, self._thread, self._base = settings, thread, Base.of(thread.engine, model)
        self._launch = Launch.of(settings, thread.engine, self._base, ranks) if settings.vllm_command else None
        self._probes = Probes(thread, settings.vllm_tolerance)
        self._server: Server | None = None
        self._trouble, self._wait_until = "", math.inf
        """While there is no server: why not, and until when jobs wait for one."""
        self._changed, self._turns = asyncio.Event(), Turns(1)
        self._keeping: asyncio.Task[None] | None = None
        self._told_at: dict[str, float] = {}
        self.served = self.unserved = 0
        """Counts of jobs."""

    @property
    def server(self) -> Server | None:
        return None if self._server is None or self._server.lost.done() else self._server

    async def start(self) -> None:
        """Return once a server has passed its check, or raise `VllmError`. From then on, replace any that is lost."""
        await self._probes.prepare()
        self._keeping = asyncio.create_task(self._keep())
        self._keeping.add_done_callback(lambda _: self._changed.set())
        await self._changed.wait()
        if self._keeping.done():
            self._keeping.result()

    async def close(self) -> None:
        if self._keeping:
            self._keeping.cancel()
            await asyncio.wait([self._keeping])

    async def submit(self, job: SampleJob) -> SampleResult:
        try:
            result = await self._draw(job)
        except VllmError as error:
            self.unserved += 1
            self._tell(str(error))
            if self._settings.vllm_fallback == "engine":
                return await self._thread.submit(job)
            raise error.shown_as(f"this service samples only on vLLM, which cannot serve this: {error}") from None
        self.served += 1
        return result

    async def _draw(self, job: SampleJob) -> SampleResult:
        """A new attempt has the same seeds, and the service drops the tokens that it has streamed already."""
        assert self._server
        self._server.limits.require_served(job)  # So that such a job does not wait for a restart.
        for attempt in range(1, 1 + ATTEMPTS):
            # A last attempt shares vLLM only with its own tenant's, so that no other tenant's job can make it fail.
            async with self._turns.take(job.tenant if attempt == ATTEMPTS else None):
                server = await self._next_server()
                try:
                    return await server.sample(job)
                except LostError as error:
                    cause = str(error)
                await server.look()
        logger.warning("vLLM failed at a request %d times: %s", ATTEMPTS, cause)
        raise LostError(f"it failed {ATTEMPTS} times while drawing its samples")

    async def _next_server(self) -> Server:
        """Jobs wait for a restart, since the engine would draw other tokens from their seeds."""
        while (server := self.server) is None:
            if time.monotonic() >= self._wait_until:
                raise LostError(self._trouble)
            self._changed.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), 1)
        return server

    async def _keep(self) -> None:
        pause = 0.0
        while True:
            try:
                async with (
                    self._reach() as reached,
                    Server.checked(reached, self._thread, self._base, self._probes, self._settings) as server,
                ):
                    self._server, self._wait_until, pause = server, math.inf, 0
                    self._changed.set()
                    raise LostError(await asyncio.shield(server.lost))
            except Exception as error:
                if self._server is None:
                    raise
                self._note_loss(error)
            await asyncio.sleep(pause)
            pause = min(2 * pause + 1, LONGEST_PAUSE_SECONDS)

    def _note_loss(self, error: Exception) -> None:
        if isinstance(error, UnservedError):
            self._trouble, self._wait_until = "it has failed its check after a restart", 0
        else:
            self._trouble = "it is down"
            self._wait_until = min(self._wait_until, time.monotonic() + self._settings.vllm_wait_seconds)
        logger.warning(
            "vLLM does not serve, since %s: %s", self._trouble, error, exc_info=not isinstance(error, VllmError)
        )

    def _reach(self) -> AbstractAsyncContextManager[reach.Reached]:
        settings = self._settings
        folder = Path(settings.vllm_folder).absolute() if settings.vllm_folder else None
        if self._launch:
            return reach.started(self._launch, folder, settings.vllm_wait_seconds)
        assert settings.vllm_url and folder
        return reach.pointed_at(settings.vllm_url, folder, settings.vllm_wait_seconds)

    def _tell(self, reason: str) -> None:
        now, to_engine = time.monotonic(), self._settings.vllm_fallback == "engine"
        self._told_at = {each: at for each, at in self._told_at.items() if now - at < TELL_SECONDS}
        level = logging.DEBUG if reason in self._told_at else logging.INFO
        self._told_at.setdefault(reason, now)
        logger.log(
            level, "%s a request that vLLM cannot serve: %s", "the engine takes" if to_engine else "refusing", reason
        )
