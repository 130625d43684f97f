"""A fair queue for a few places."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager


class Turns:
    """Tenants take turns, and each tenant's keys go in order of arrival. Callers with one key share a place."""

    def __init__(self, places: int) -> None:
        self._places = places
        self._holders: Counter[Hashable] = Counter()
        self._waiting: dict[str, dict[Hashable, list[asyncio.Future[None]]]] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._holders

    @property
    def contested(self) -> bool:
        return bool(self._waiting)

    @asynccontextmanager
    async def take(self, key: Hashable, tenant: str = "") -> AsyncIterator[None]:
        # Even a key that has a place queues behind others, or a steady flow of callers would keep it for ever.
        granted: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(tenant, {}).setdefault(key, []).append(granted)
        self._admit()
        try:
            await granted
            yield
        finally:
            if not granted.cancelled():
                self._holders[key] -= 1
                if not self._holders[key]:
                    del self._holders[key]
                self._admit()

    def _admit(self) -> None:
        while self._waiting:
            tenant, queue = next(iter(self._waiting.items()))
            key = next(iter(queue))
            if key not in self._holders and len(self._holders) >= self._places:
                return
            for granted in queue.pop(key):
                if not granted.cancelled():
                    self._holders[key] += 1
                    granted.set_result(None)
            del self._waiting[tenant]
            if queue:
                self._waiting[tenant] = queue
