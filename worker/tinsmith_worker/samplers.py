"""Finds the weights of a sampler: in memory, in storage, or by replaying its run."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from tinsmith.errors import NotFoundError
from tinsmith_store.outage import patiently
from tinsmith_store.store import Store
from tinsmith_store.tables import Sampler

from .engine import Adapter
from .engine_thread import EngineThread
from .run_state import RunState
from .sampler_cache import SamplerCache
from .turns import Turns

REPLAY_POLL_SECONDS = 0.05
MIN_ROOM = 4


class Samplers:
    def __init__(
        self, store: Store, thread: EngineThread, unstored: Callable[[str, str], Adapter | None], runs: int
    ) -> None:
        self._store, self._thread, self._unstored = store, thread, unstored
        room = max(runs, MIN_ROOM)
        self.cache: SamplerCache[Adapter] = SamplerCache(room, self._forget)
        # Weights in use cannot leave memory, so their number is bounded. By tenant, so that none waits for another.
        self._turns: dict[str, Turns] = defaultdict(lambda: Turns(2 * room))
        self._loading: dict[str, asyncio.Task[Adapter]] = {}

    @asynccontextmanager
    async def weights(self, version: str, tenant: str) -> AsyncIterator[Adapter]:
        async with self._turns[tenant].take(version):
            with self.cache.pinned(version):
                yield self.cache.get(version) or await asyncio.shield(self._start_loading(version))

    def _forget(self, version: str) -> None:
        self._thread.call(self._thread.engine.forget, version)

    def _start_loading(self, version: str) -> asyncio.Task[Adapter]:
        if version not in self._loading:
            self._loading[version] = task = asyncio.create_task(patiently(lambda: self._load(version)))
            task.add_done_callback(lambda _: self._loading.pop(version))
        return self._loading[version]

    async def _load(self, version: str) -> Adapter:
        while (row := await self._store.db.brief(self._row, version)).blob is None:
            # The last worker died before it stored them, or a worker is storing them now.
            if adapter := self._unstored(row.run_id, version):
                break
            await asyncio.sleep(REPLAY_POLL_SECONDS)
        else:
            state = await asyncio.to_thread(RunState.read, self._store, row.blob, self._thread.engine, True)
            adapter = state.train.adapter
        self.cache.add(version, adapter)
        return adapter

    def _row(self, version: str) -> Sampler:
        with self._store.db.read() as session:
            if (row := session.get(Sampler, version)) is None:
                raise NotFoundError(f"sampler {version} was closed, or its run could not be restored to rebuild it")
            return row
