"""The state of a run that this worker holds, and its moves between the device, host memory and storage."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

import torch

from tinsmith_store.runs.lease import RunLease
from tinsmith_store.store import Store

from ..engine import LoraSpec
from ..engine.out_of_memory import is_out_of_memory
from ..engine_thread import EngineThread
from ..host.allocator import return_freed_memory
from .run_state import RunState
from .write_behind import WriteBehind

Guard = Callable[[], AbstractAsyncContextManager[None]]


class HeldState:
    def __init__(self, store: Store, lease: RunLease, thread: EngineThread, writes: WriteBehind, guard: Guard) -> None:
        """Each restore from storage happens inside `guard()`."""
        self._store, self._lease, self._thread, self._guard = store, lease, thread, guard
        self.writes = writes
        self.position = lease.run.state_position
        """The journal position of the last operation that the state includes."""
        self._state: RunState | None = None
        self._unsaved = False
        self.unsaved_seconds = 0.0
        """Seconds of work since the last snapshot, which a replay would repeat."""
        self.whole = asyncio.Event()
        """Clear from `let_go` to `advance`, when there is no state to store."""
        self.whole.set()

    @property
    def state(self) -> RunState:
        assert self._state is not None, "the run has no turn"
        return self._state

    @property
    def size_bytes(self) -> int:
        return self._state.size_bytes if self._state else 0

    def advance(self, position: int, state: RunState, seconds: float) -> None:
        self.position, self._state, self._unsaved = position, state, True
        self.unsaved_seconds += seconds
        self.whole.set()

    async def let_go(self) -> None:
        """Give up the gradient and the moments to an operation that replaces them, so that none is held twice."""
        self._state = RunState.of_weights(self.state.train.adapter)
        self.whole.clear()
        await self.writes.detach(self._thread)

    def snapshot(self) -> None:
        """Start to store the state, if no snapshot has it."""
        if self._unsaved and self.whole.is_set():
            self.writes.add_snapshot(self.position, self.state)
        self._unsaved, self.unsaved_seconds = False, 0.0

    async def load(self) -> None:
        try:
            await self._load()
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise MemoryError(str(error)) from error
            raise

    async def _load(self) -> None:
        thread = self._thread
        if self._state is not None:
            self._state = await thread.call(self._state.placed, thread.engine)
            return
        run = await self._lease.retry_on_outage(self._lease.current_run)
        async with self._guard():
            spec = LoraSpec.from_stored(run.lora)
            if (blob := run.state_blob) is None:
                self._state = RunState(await thread.call(thread.engine.new_state, spec, run.seed % 2**64))
            else:
                stored = await self._lease.retry_on_outage(
                    lambda: RunState.read(self._store, blob, thread.engine, run.state_weights_only)
                )
                stored = RunState(thread.engine.conform(stored.train, spec), stored.failure)
                self._state = await thread.call(stored.placed, thread.engine)

    async def offload(self) -> None:
        await self.writes.flush()  # State that is waiting to be written also takes device memory.
        if self._state is not None:
            self._state = await self._thread.call(self._state.copy_to, torch.device("cpu"))

    async def store(self) -> None:
        self.snapshot()
        await self.writes.flush()
        self._state = None
        await asyncio.to_thread(return_freed_memory)  # Otherwise the heap would fragment as states come and go.
