"""Holds one run: follows its journal, in turns on the device, and says when to take snapshots."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile

from sqlalchemy.exc import OperationalError
from sqlalchemy.exc import TimeoutError as PoolTimeoutError

from tinsmith.errors import InternalServerError, TinsmithError
from tinsmith_store.lease import Lease, LeaseLostError
from tinsmith_store.store import Store
from tinsmith_store.tables import Operation, Status

from .engine import Adapter
from .engine_thread import EngineThread
from .executor import PASSES, Executor
from .held_state import HeldState
from .residency import Residency
from .translate import public_error

logger = logging.getLogger(__name__)

WINDOW = 32
"""Operations read, and so at most in flight, at a time."""
MAX_ATTEMPTS = 3
RELEASE_SECONDS = 300
TURN_SECONDS = 1
"""While others wait, a run with more work keeps its place this long, so that moves do not outweigh work."""
STORAGE_ERRORS = (OSError, OperationalError, PoolTimeoutError)


@dataclass(frozen=True)
class Host:
    """What a worker lends to its runs."""

    store: Store
    thread: EngineThread
    residency: Residency
    snapshot_seconds: float
    on_weights: Callable[[str, Adapter], None]
    on_progress: Callable[[str], None]
    serving: asyncio.Event = field(default_factory=asyncio.Event)
    """Set once every run has settled. Until then one operation runs at a time."""


class RunDriver:
    def __init__(self, host: Host, run_id: str) -> None:
        self._host, self._run_id = host, run_id
        self._doorbell = asyncio.Event()
        self.settled = asyncio.Event()
        """Set once the operations that may have been in flight at a crash have ended."""
        self.error: TinsmithError | None = None
        self._held: HeldState | None = None
        self.task = asyncio.create_task(self._run())

    def wake(self) -> None:
        self._doorbell.set()

    def unstored_weights(self, version: str) -> Adapter | None:
        return self._held.writes.samplers.get(version) if self._held else None

    async def stop(self) -> None:
        held = self._held
        self.task.cancel()
        await asyncio.wait([self.task])
        if held:
            await held.store()

    async def _run(self) -> None:
        try:
            lease = await asyncio.to_thread(Lease, self._host.store, self._run_id)
            self._held = HeldState(self._host.store, lease, self._host.thread)
            try:
                await self._follow(lease, self._held)
            except (LeaseLostError, *STORAGE_ERRORS):
                raise
            except Exception as error:
                cause = public_error(error)
                self.error = InternalServerError(f"run {self._run_id} could not be restored: {cause}")
                logger.error("%s", self.error)
                await asyncio.to_thread(lease.fail_pending, self.error)
                self._report_progress()
        except LeaseLostError:
            pass
        except STORAGE_ERRORS:
            # What is in memory may be ahead of the journal, so the sweep starts the run afresh.
            logger.exception("run %s: cannot record its work, and will try again", self._run_id)
        finally:
            if self._held:
                self._host.residency.remove(self._held)
            self._held = None
            self.settled.set()

    async def _follow(self, lease: Lease, held: HeldState) -> None:
        backlog: deque[Operation] = deque()
        while True:
            if not backlog:
                await self._read(lease, held, backlog)
            if backlog:
                async with self._host.residency.turn(held, lease.run.tenant_id):
                    await self._take_turn(lease, held, backlog)
            else:
                self.settled.set()
            if self.settled.is_set():
                await self._host.serving.wait()  # Without a turn, which a run that has yet to settle may need.
            if not backlog and not self._doorbell.is_set() and self.settled.is_set() and not await self._idle(held):
                return

    async def _read(self, lease: Lease, held: HeldState, backlog: deque[Operation]) -> None:
        self._doorbell.clear()
        backlog.extend(await self._host.store.db.brief(lease.read_after, held.position, WINDOW))
        if len(backlog) == WINDOW:
            self._doorbell.set()

    async def _take_turn(self, lease: Lease, held: HeldState, backlog: deque[Operation]) -> None:
        host, deadline = self._host, time.monotonic() + TURN_SECONDS
        executor = Executor(held.state, lease, host.thread, held.writes, host.on_weights, self._report_progress)
        while backlog:
            started, step = time.monotonic(), _next_step(backlog)
            suspect = not host.serving.is_set() and any(operation.status == Status.PENDING for operation in step)
            count = await (self._execute_suspects(lease, executor, step) if suspect else executor.execute(step))
            held.advance(step[count - 1].position, executor.state, time.monotonic() - started)
            for _ in range(count):
                backlog.popleft()
            if held.unsaved_seconds >= host.snapshot_seconds:
                held.snapshot()
            if suspect:
                self.settled.set()
            if suspect or (host.residency.contested and time.monotonic() >= deadline):
                return
            if not backlog and self._doorbell.is_set():
                await self._read(lease, held, backlog)
            if backlog:
                await asyncio.sleep(0)  # A row of small operations may never wait for anything.

    async def _execute_suspects(self, lease: Lease, executor: Executor, step: Sequence[Operation]) -> int:
        """One at a time and counted, so that an operation which kills its worker cannot do so for ever."""
        for operation in step:
            pending = operation.status == Status.PENDING
            if pending and operation.attempts >= MAX_ATTEMPTS:
                error = InternalServerError(f"the worker died {MAX_ATTEMPTS} times while running this operation alone")
                await asyncio.to_thread(lease.fail, operation, error)
                self._report_progress()
            elif pending:
                await asyncio.to_thread(lease.set_attempts, operation, operation.attempts + 1)
            try:
                await executor.execute([operation])
            except BaseException:
                if pending:  # A shutdown or a full disk is not the operation's doing.
                    with suppress(Exception):
                        lease.set_attempts(operation, operation.attempts)
                raise
        return len(step)

    async def _idle(self, held: HeldState) -> bool:
        """Wait for work. False if none came, and the run can be let go."""
        if await self._rung_within(self._host.snapshot_seconds):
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

    def _report_progress(self) -> None:
        self._host.on_progress(self._run_id)


def _next_step(backlog: deque[Operation]) -> list[Operation]:
    """Neighbouring forward and backward operations go together; every other one stands alone."""
    return list(takewhile(lambda operation: operation.kind in PASSES, backlog)) or [backlog[0]]
