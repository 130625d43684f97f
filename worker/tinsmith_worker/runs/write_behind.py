"""Stores a run's sampler weights and snapshots off the hot path."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from tinsmith_store.database.outage import cause_of
from tinsmith_store.process import log_lines
from tinsmith_store.runs.lease import LeaseLostError, RunLease

from ..engine import Adapter
from ..engine_thread import EngineThread
from .run_state import RunState
from .snapshot import Snapshot

logger = logging.getLogger(__name__)

MAX_UNSTORED_SAMPLERS = 4
RETRY_SECONDS = 1

# Threads of their own, so that many snapshots at once do not hold up the recording of results.
_WRITERS = ThreadPoolExecutor(2, "write-behind")


class WriteBehind:
    """Stores samplers before snapshots, since a replay cannot rebuild a sampler that is older than the snapshot."""

    def __init__(self, lease: RunLease, on_stored: Callable[[str], None]) -> None:
        self._lease, self.on_stored = lease, on_stored
        self.samplers: dict[str, Adapter] = {}
        self._snapshot: Snapshot | None = None
        self._writing: Snapshot | None = None
        self._task: asyncio.Task[None] | None = None
        self._outage: str | None = None

    async def add_sampler(self, version: str, adapter: Adapter) -> None:
        self.samplers[version] = adapter
        self._start()
        if len(self.samplers) > MAX_UNSTORED_SAMPLERS:
            await self.flush()

    def add_snapshot(self, position: int, state: RunState) -> None:
        """Queue a snapshot, replacing any that is still waiting to be written."""
        self._snapshot = Snapshot(position, state)
        self._start()

    async def detach(self, thread: EngineThread) -> None:
        """Once this returns, no snapshot holds the run's tensors."""
        try:
            for snapshot in (self._writing, self._snapshot):
                if snapshot and snapshot.shared:
                    await thread.call(snapshot.detach)
        except (MemoryError, RuntimeError):  # The host has no room for a copy.
            await self.flush()

    async def flush(self) -> None:
        while self._task is not None and not self._task.done():
            await asyncio.wait([self._task], timeout=RETRY_SECONDS)
            if self._outage:
                with suppress(LeaseLostError):  # The writing task detects a lost lease itself.
                    await self._lease.note_outage(self._outage)

    def _start(self) -> None:
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._write_all())

    async def _write_all(self) -> None:
        log_lines.begin(run_id=self._lease.run.id)  # Another run's task may have started this one.
        while self.samplers or self._snapshot:
            try:
                # Check the lease, or a run that was lost would keep its tensors until storage is back.
                if self._outage:
                    await asyncio.to_thread(self._lease.current_run)
                await self._write_one()
            except LeaseLostError:
                self.samplers, self._snapshot = {}, None
            except Exception as error:
                if self._outage != (cause := cause_of(error)):
                    logger.warning("cannot store the run's state, and will try again: %s", cause)
                self._outage = cause
                await asyncio.sleep(RETRY_SECONDS)
                continue
            self._outage = None

    async def _write_one(self) -> None:
        lease, run = self._lease, asyncio.get_running_loop().run_in_executor
        if self.samplers:
            version, adapter = next(iter(self.samplers.items()))
            if await run(_WRITERS, lease.sampler_needs_weights, version):  # Its client may have closed it.
                await run(_WRITERS, lease.store_sampler, version, RunState.of_weights(adapter).stream())
            del self.samplers[version]
            self.on_stored(version)
        elif snapshot := self._snapshot:
            self._writing = snapshot
            try:
                await run(_WRITERS, lambda: lease.store_snapshot(snapshot.position, snapshot.stream()))
            finally:
                self._writing = None
            if self._snapshot is snapshot:
                self._snapshot = None
