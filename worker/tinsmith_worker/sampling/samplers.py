"""Finds the weights of a sampler: in memory, in storage, or by replaying its run."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial

from tinsmith.errors import NotFoundError
from tinsmith.protocol.ids import parse_weight_version
from tinsmith_store.database.outage import retry_on_outage
from tinsmith_store.runs.lease import sampler_blob
from tinsmith_store.store import Store

from ..engine import Adapter, EngineError
from ..engine.out_of_memory import is_out_of_memory
from ..engine_thread import EngineThread
from ..runs.run_state import RunState
from ..runs.turns import Turns
from .sampler_cache import SamplerCache

logger = logging.getLogger(__name__)

LOOK_SECONDS = 0.25
"""How often to poll for weights that are not stored yet.

Polling covers a lost notification, and finds weights that a replay has rebuilt while storage is down.
"""
MOST_AHEAD = 4
"""The limit on concurrent loads when prefetching, so that many runs at once cannot fill the memory."""
MIN_ROOM = 4


class Samplers:
    def __init__(
        self, store: Store, thread: EngineThread, unstored: Callable[[str, str], Adapter | None], runs: int
    ) -> None:
        self._store, self._thread, self._unstored = store, thread, unstored
        room = max(runs, MIN_ROOM)
        self.cache: SamplerCache[Adapter] = SamplerCache(room, self._forget)
        # Weights in use cannot be evicted, so limit their number, per tenant so that no tenant waits for another.
        self._turns: dict[str, Turns] = defaultdict(lambda: Turns(2 * room))
        self._loading: dict[str, asyncio.Task[Adapter]] = {}
        self._stored: dict[str, asyncio.Event] = {}

    @asynccontextmanager
    async def weights(self, version: str, tenant: str) -> AsyncIterator[Adapter]:
        async with self._turns[tenant].take(version):
            with self.cache.pinned(version):
                yield self.cache.get(version) or await asyncio.shield(self._start_loading(version))

    def contested(self, tenant: str) -> bool:
        """Whether some of the tenant's requests wait for others to let go of their weights."""
        return self._turns[tenant].contested

    def note_stored(self, version: str, new_runs: bool) -> None:
        """Handle the news that a weight version is stored: wake a load that waits for it, or prefetch it.

        Weights are prefetched if their run samples on this worker, or, with `new_runs`, for any run that there is room
        for.
        """
        if version in self._stored:
            self._stored[version].set()
        elif len(self._loading) < MOST_AHEAD and self.cache.welcomes(version, new_runs):
            self._start_loading(version)

    def _forget(self, version: str) -> None:
        self._thread.call(self._thread.engine.forget, version)

    def _start_loading(self, version: str) -> asyncio.Task[Adapter]:
        if version not in self._loading or self._loading[version].done():
            self._stored[version] = asyncio.Event()
            self._loading[version] = task = asyncio.create_task(retry_on_outage(lambda: self._load(version)))
            task.add_done_callback(partial(self._end_loading, version))
        return self._loading[version]

    def _end_loading(self, version: str, task: asyncio.Task[Adapter]) -> None:
        if self._loading.get(version) is task:
            del self._stored[version], self._loading[version]
        if not task.cancelled():
            task.exception()  # Mark the exception as retrieved, since there may be no request waiting for it.

    async def _load(self, version: str) -> Adapter:
        started, stored = time.monotonic(), self._stored[version]
        while (blob := await self._store.db.call_small(sampler_blob, self._store.db, version)) is None:
            # Either the run's previous worker died before it stored the weights, or a worker is storing them now.
            if adapter := self._unstored(parse_weight_version(version)[0], version):
                break
            if not self.cache.is_pinned(version):
                raise NotFoundError(f"sampler {version} is not stored, and no request waits for it")
            with suppress(TimeoutError):
                await asyncio.wait_for(stored.wait(), LOOK_SECONDS)
            stored.clear()
        else:
            state = await asyncio.to_thread(RunState.read, self._store, blob, self._thread.engine, True)
            adapter = await self._place(version, state)
        self.cache.add(version, adapter)
        fields = {"sampler_id": version, "seconds": round(time.monotonic() - started, 4)}
        logger.debug("fetched a sampler's weights", extra={"fields": fields})
        return adapter

    async def _place(self, version: str, state: RunState) -> Adapter:
        """If memory runs out and a request waits, evict idle weights or wait for busy ones, and try again."""
        while True:
            others = len(self.cache)
            try:
                return (await self._thread.call(state.placed, self._thread.engine)).train.adapter
            except RuntimeError as error:
                if not (is_out_of_memory(error) and self.cache.is_pinned(version)):
                    raise
                if not (others or len(self.cache)):
                    raise EngineError("the worker has no memory left for this sampler's weights") from error
            if not self.cache.evict_idle():
                await asyncio.sleep(LOOK_SECONDS)
