"""Finds the weights of a sampler: in memory, in storage, or by replaying its run."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable

from tinsmith.errors import NotFoundError
from tinsmith_store.store import Store
from tinsmith_store.tables import Sampler

from .driver import RunDriver
from .engine import Adapter
from .engine_thread import EngineThread
from .run_state import RunState

RESIDENT = 16
REPLAY_POLL_SECONDS = 0.05


class Samplers:
    def __init__(self, store: Store, thread: EngineThread, wake: Callable[[str], RunDriver]) -> None:
        self._store, self._thread, self._wake = store, thread, wake
        self._resident: OrderedDict[str, Adapter] = OrderedDict()
        self._loading: dict[str, asyncio.Task[Adapter]] = {}

    def add(self, version: str, adapter: Adapter) -> None:
        self._resident[version] = adapter
        if len(self._resident) > RESIDENT:
            # Jobs that still use these weights keep their own reference.
            oldest, _ = self._resident.popitem(last=False)
            self._thread.call(self._thread.engine.forget, oldest)

    async def weights(self, version: str) -> Adapter:
        if version in self._resident:
            self._resident.move_to_end(version)
            return self._resident[version]
        if version not in self._loading:
            self._loading[version] = task = asyncio.create_task(self._load(version))
            task.add_done_callback(lambda _: self._loading.pop(version))
        return await asyncio.shield(self._loading[version])

    async def _load(self, version: str) -> Adapter:
        while (row := await asyncio.to_thread(self._row, version)).blob is None:
            # The last worker died before it stored them, or this one is storing them now.
            driver = self._wake(row.run_id)
            if driver.writes and (adapter := driver.writes.samplers.get(version)):
                break
            await asyncio.wait([driver.task], timeout=REPLAY_POLL_SECONDS)
            if driver.error:
                raise driver.error
        else:
            state = await asyncio.to_thread(RunState.read, self._store, row.blob, self._thread.engine, True)
            adapter = state.train.adapter
        self.add(version, adapter)
        return adapter

    def _row(self, version: str) -> Sampler:
        with self._store.db.read() as session:
            if (row := session.get(Sampler, version)) is None:
                raise NotFoundError(f"sampler {version} was closed while this request waited")
            return row
