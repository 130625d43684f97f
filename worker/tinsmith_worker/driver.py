"""Holds one run: restores it, follows its journal, and takes snapshots."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby

from sqlalchemy.exc import OperationalError
from sqlalchemy.exc import TimeoutError as PoolTimeoutError

from tinsmith.errors import InternalServerError, TinsmithError
from tinsmith_store.lease import Lease, LeaseLostError
from tinsmith_store.store import Store
from tinsmith_store.tables import Operation, Status

from .engine import Adapter, LoraSpec
from .engine_thread import EngineThread
from .executor import PASSES, Executor
from .run_state import RunState
from .translate import public_error
from .write_behind import WriteBehind

logger = logging.getLogger(__name__)

WINDOW = 32
"""Operations read, and so at most in flight, at a time."""
MAX_ATTEMPTS = 3
RELEASE_SECONDS = 300
STORAGE_ERRORS = (OSError, OperationalError, PoolTimeoutError)


@dataclass(frozen=True)
class Host:
    """What a worker lends to its runs."""

    store: Store
    thread: EngineThread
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
        self.writes: WriteBehind | None = None
        self._unsaved: tuple[int, RunState] | None = None
        """The state after the last whole operation, if no snapshot has it."""
        self._unsaved_seconds = 0.0
        self.task = asyncio.create_task(self._run())

    def wake(self) -> None:
        self._doorbell.set()

    async def stop(self) -> None:
        self.task.cancel()
        await asyncio.wait([self.task])
        await self._save_all()

    async def _run(self) -> None:
        try:
            lease = await asyncio.to_thread(Lease, self._host.store, self._run_id)
            self.writes = WriteBehind(lease)
            try:
                await self._follow(lease, self.writes)
            except (LeaseLostError, *STORAGE_ERRORS):
                raise
            except Exception as error:
                cause = public_error(error)
                self.error = InternalServerError(f"run {self._run_id} could not be restored: {cause}")
                logger.error("%s", self.error)
                await asyncio.to_thread(lease.fail_pending, self.error)
                self._host.on_progress(self._run_id)
        except LeaseLostError:
            pass
        except STORAGE_ERRORS:
            # What is in memory may be ahead of the journal, so the sweep starts the run afresh.
            logger.exception("run %s: cannot record its work, and will try again", self._run_id)
        finally:
            self.settled.set()

    async def _follow(self, lease: Lease, writes: WriteBehind) -> None:
        host, position = self._host, lease.run.state_position
        state = await self._restore(lease)
        executor = Executor(state, lease, host.thread, writes, host.on_weights, lambda: host.on_progress(self._run_id))
        while True:
            self._doorbell.clear()
            operations = await asyncio.to_thread(lease.read_after, position, WINDOW)
            for step in _steps(operations):
                started = time.monotonic()
                if not host.serving.is_set() and any(operation.status == Status.PENDING for operation in step):
                    await self._execute_suspects(lease, executor, step)
                else:
                    await executor.execute(step)
                position = step[-1].position
                self._unsaved = position, executor.state
                self._unsaved_seconds += time.monotonic() - started
                if self._unsaved_seconds >= host.snapshot_seconds:
                    self._snapshot()
            if len(operations) < WINDOW:
                await self._settle()
                if not await self._idle():
                    return

    async def _restore(self, lease: Lease) -> RunState:
        run, thread = lease.run, self._host.thread
        if run.state_blob is None:
            return RunState(await thread.call(thread.engine.new_state, LoraSpec(**run.lora), run.seed % 2**64))
        store = self._host.store
        return await asyncio.to_thread(RunState.read, store, run.state_blob, thread.engine, run.state_weights_only)

    async def _execute_suspects(self, lease: Lease, executor: Executor, step: Sequence[Operation]) -> None:
        """One at a time and counted, so that an operation which kills its worker cannot do so for ever."""
        for operation in step:
            pending = operation.status == Status.PENDING
            if pending and operation.attempts >= MAX_ATTEMPTS:
                error = InternalServerError(f"the worker died {MAX_ATTEMPTS} times while running this operation alone")
                await asyncio.to_thread(lease.fail, operation, error)
                self._host.on_progress(self._run_id)
            elif pending:
                await asyncio.to_thread(lease.set_attempts, operation, operation.attempts + 1)
            try:
                await executor.execute([operation])
            except BaseException:
                if pending:  # A shutdown or a full disk is not the operation's doing.
                    with suppress(Exception):
                        lease.set_attempts(operation, operation.attempts)
                raise
        await self._settle()

    async def _settle(self) -> None:
        self.settled.set()
        await self._host.serving.wait()

    async def _idle(self) -> bool:
        """Wait for work. False if none came, and the run can leave memory."""
        if await self._rung_within(self._host.snapshot_seconds):
            return True
        self._snapshot()
        if await self._rung_within(RELEASE_SECONDS):
            return True
        await self._save_all()
        return self._doorbell.is_set()

    async def _rung_within(self, seconds: float) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._doorbell.wait()
        return self._doorbell.is_set()

    def _snapshot(self) -> None:
        if self._unsaved and self.writes:
            self.writes.add_snapshot(*self._unsaved)
        self._unsaved, self._unsaved_seconds = None, 0.0

    async def _save_all(self) -> None:
        self._snapshot()
        if self.writes:
            await self.writes.flush()


def _steps(operations: Sequence[Operation]) -> Iterator[list[Operation]]:
    """Neighbouring forward and backward operations go together; every other one stands alone."""
    for shared, group in groupby(operations, key=lambda operation: operation.kind in PASSES):
        members = list(group)
        yield from [members] if shared else ([operation] for operation in members)
