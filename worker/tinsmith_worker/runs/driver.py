"""Drives one run: executes its journal during its turns on the device, and decides when to take snapshots."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import takewhile

from tinsmith.errors import InternalServerError
from tinsmith_store.database.outage import retry_on_outage
from tinsmith_store.process import log_lines
from tinsmith_store.runs.lease import LeaseLostError, PlacedElsewhereError, RewoundError, RunLease
from tinsmith_store.store import Store
from tinsmith_store.tables import Operation

from ..engine import Adapter
from ..engine_thread import EngineThread
from ..recovery.isolation import CrashBlame, Isolation, failure_after_crashes
from ..translate import public_error
from .executor import PASSES, Executor
from .held_state import HeldState
from .residency import Residency
from .write_behind import WriteBehind

logger = logging.getLogger(__name__)

WINDOW = 32
"""How many operations are read from the journal at a time, which also bounds how many are in flight."""
RELEASE_SECONDS = 300
TURN_SECONDS = 1
"""While other runs wait, a busy run stays on the device this long, so that swapping does not outweigh work."""
WHOLE_SECONDS = 5
"""How long a drain waits for an operation that is replacing the state. After that, the last snapshot has to do."""
MIN_SNAPSHOT_SECONDS, MAX_SNAPSHOT_SECONDS = 2, 30
SNAPSHOT_BYTES_PER_SECOND = 2 << 20
"""A small state is cheap to store, so by default it is stored more often and its replay is shorter."""


@dataclass(frozen=True)
class Host:
    """The worker's shared services and callbacks, which every run's driver uses."""

    store: Store
    thread: EngineThread
    residency: Residency
    isolation: Isolation
    snapshot_seconds: float | None
    on_weights: Callable[[str, Adapter], None]
    on_published: Callable[[str], None]
    """Called with a weight version once in-flight samplers may move to it."""
    on_stored: Callable[[str], None]
    """Called with a weight version once other workers can fetch it."""
    on_progress: Callable[[str, int | None], None]
    on_placed: Callable[[str, str], None]
    """Called with a run's id and the id of the other worker that the run was placed on."""
    on_rewound: Callable[[str], None]


class RunDriver:
    def __init__(self, host: Host, run_id: str, worker_id: str, taking: asyncio.Semaphore) -> None:
        """The driver holds the `taking` semaphore while it acquires the run's lease."""
        self._host, self._run_id, self._taking = host, run_id, taking
        self._doorbell, self._gate = asyncio.Event(), AsyncExitStack()
        self.lease: RunLease | None = None
        self._held: HeldState | None = None
        self.task = asyncio.create_task(self._run(worker_id))
        """The task's result is True if the run may have more work, and so needs a new driver."""

    def wake(self) -> None:
        self._doorbell.set()

    def unstored_weights(self, version: str) -> Adapter | None:
        return self._held.writes.samplers.get(version) if self._held else None

    async def hand_over(self) -> None:
        """Store the run's state and release it. Work in flight is dropped, and the next worker repeats it."""
        if held := self._held:
            with suppress(TimeoutError):
                async with asyncio.timeout(WHOLE_SECONDS):
                    await held.whole.wait()
        self.task.cancel()
        await asyncio.wait([self.task])
        if held and self.lease:
            with suppress(LeaseLostError):
                await held.store()
                if heir := await self.lease.retry_on_outage(self.lease.hand_over):
                    self._host.on_placed(self._run_id, heir)

    async def _run(self, worker_id: str) -> bool:
        host = self._host
        log_lines.begin(run_id=self._run_id)
        try:
            self.lease = await retry_on_outage(partial(self._take, worker_id))
        except LeaseLostError:
            return False
        except PlacedElsewhereError as placed:
            if placed.worker_id:
                host.on_placed(self._run_id, placed.worker_id)
            return False
        try:
            await self._hold(self.lease)
        except LeaseLostError as error:
            if isinstance(error, RewoundError):
                host.on_rewound(self._run_id)
            return True
        return self._doorbell.is_set()

    async def _take(self, worker_id: str) -> RunLease:
        store = self._host.store
        async with self._taking:
            return await store.db.call(RunLease, store, self._run_id, worker_id, before_waiting=self._gate.aclose)

    async def _hold(self, lease: RunLease) -> None:
        host, blame = self._host, CrashBlame(lease.run)
        writes = WriteBehind(lease, host.on_stored)
        self._held = HeldState(host.store, lease, host.thread, writes, lambda: self._in_gate(blame.of_replay()))
        try:
            await self._follow(lease, self._held, blame)
            await lease.retry_on_outage(lease.release)
        except LeaseLostError:
            raise
        except Exception as error:
            failure = InternalServerError(f"run {self._run_id} could not be restored: {public_error(error)}")
            try:
                await lease.retry_on_outage(lambda: lease.give_up(failure))
                # Log only after `give_up` succeeds. If another worker has taken the run, the error may only mean that
                # its snapshot has dropped data that this worker was reading.
                logger.error("%s", failure)
            finally:
                self._report_progress()
        finally:
            host.residency.remove(self._held)
            self._held = None

    async def _follow(self, lease: RunLease, held: HeldState, blame: CrashBlame) -> None:
        backlog: deque[Operation] = deque()
        while True:
            if not backlog:
                await self._read(lease, held, backlog)
            if backlog:
                async with self._host.residency.turn(held, lease.run.tenant_id):
                    await self._take_turn(lease, held, backlog, blame)
            if not backlog and not self._doorbell.is_set():
                await self._clear_blame(lease, blame)
                if not await self._idle(held):
                    return

    async def _read(self, lease: RunLease, held: HeldState, backlog: deque[Operation]) -> None:
        self._doorbell.clear()
        backlog.extend(
            await retry_on_outage(lambda: self._host.store.db.call_small(lease.read_after, held.position, WINDOW))
        )
        if len(backlog) == WINDOW:
            self._doorbell.set()

    async def _take_turn(self, lease: RunLease, held: HeldState, backlog: deque[Operation], blame: CrashBlame) -> None:
        host, deadline = self._host, time.monotonic() + TURN_SECONDS
        executor = Executor(held, lease, host.thread, host.on_weights, host.on_published, self._report_progress)
        while backlog:
            step, suspect = _next_step(backlog), None
            if blame.active:
                step, suspect = step[:1], await self._fail_or_isolate(lease, step, blame)
            async with self._in_gate(suspect):
                started = time.monotonic()
                count = await executor.execute(step)
                log_lines.begin(run_id=self._run_id)
                held.advance(step[count - 1].position, executor.state, time.monotonic() - started)
            for _ in range(count):
                backlog.popleft()
            if blame.is_over(held.position):
                await self._clear_blame(lease, blame)
            if held.unsaved_seconds >= (host.snapshot_seconds or _snapshot_seconds(held.size_bytes)):
                held.snapshot()
            if host.residency.contested and time.monotonic() >= deadline:
                return
            if not backlog and self._doorbell.is_set():
                await self._read(lease, held, backlog)
            if backlog:
                await asyncio.sleep(0)  # Yield to the event loop, which a series of small operations might never do.

    @asynccontextmanager
    async def _in_gate(self, suspect: str | None) -> AsyncIterator[None]:
        """Hold the isolation lock for training.

        Work that has to wait for storage releases it early, or one run's wait would stop the whole worker.
        """
        async with self._gate:
            await self._gate.enter_async_context(self._host.isolation.training(suspect))
            yield

    async def _fail_or_isolate(self, lease: RunLease, step: Sequence[Operation], blame: CrashBlame) -> str | None:
        suspect = blame.of_first(step)
        if error := failure_after_crashes(step[0]):
            await lease.retry_on_outage(lambda: lease.fail(step[0], error))
            self._report_progress()
        return suspect

    async def _clear_blame(self, lease: RunLease, blame: CrashBlame) -> None:
        if blame.active:
            await lease.retry_on_outage(lease.clear_crash_counts)
            blame.active = False

    async def _idle(self, held: HeldState) -> bool:
        """Wait for work. False if none came, and the run can be let go."""
        if await self._rung_within(self._host.snapshot_seconds or MAX_SNAPSHOT_SECONDS):
            return True
        held.snapshot()
        if await self._rung_within(RELEASE_SECONDS):
            return True
        await held.writes.flush()
        return self._doorbell.is_set()

    async def _rung_within(self, seconds: float) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._doorbell.wait()
        return self._doorbell.is_set()

    def _report_progress(self, position: int | None = None) -> None:
        self._host.on_progress(self._run_id, position)


def _next_step(backlog: deque[Operation]) -> list[Operation]:
    """The next operations to execute: all consecutive forward and forward_backward ones, or one of any other kind."""
    return list(takewhile(lambda operation: operation.kind in PASSES, backlog)) or [backlog[0]]


def _snapshot_seconds(state_bytes: int) -> float:
    return min(max(state_bytes / SNAPSHOT_BYTES_PER_SECOND, MIN_SNAPSHOT_SECONDS), MAX_SNAPSHOT_SECONDS)
