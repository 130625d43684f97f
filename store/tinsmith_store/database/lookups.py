"""Lookups that wait at the same time share one query, as commits share one write to the disk."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

from .outage import STORAGE_ERRORS

MOST_KEYS = 32
"""Callers share a query up to this many keys. psycopg parses a statement anew each time if it has over 50."""
LONGEST_KEY = 1024
"""A longer key gets a query of its own, since a client can send one of many megabytes."""

Rows = dict[str, Any]


class _Asked(NamedTuple):
    keys: Sequence[str]
    rows: asyncio.Future[Rows]


class SharedLookups:
    """Runs one query at a time, for the callers that came during the one before. A lone caller does not wait.

    This is no cache: each caller's query starts after its call, and so sees every commit from before the call.
    """

    def __init__(self, read: Callable[[Sequence[str]], Awaitable[Rows]]) -> None:
        self._read = read
        self._waiting: deque[_Asked] = deque()
        self._reading: asyncio.Task[None] | None = None

    async def find(self, keys: Sequence[str]) -> Rows:
        if len(keys) > MOST_KEYS or any(len(key) > LONGEST_KEY for key in keys):
            return await self._read(keys)
        self._waiting.append(asked := _Asked(keys, asyncio.get_running_loop().create_future()))
        if self._reading is None or self._reading.done():
            self._reading = asyncio.create_task(self._read_all())
        return await asked.rows

    async def _read_all(self) -> None:
        while self._waiting:
            batch, keys = [], set[str]()
            while self._waiting and len(keys) + len(self._waiting[0].keys) <= MOST_KEYS:
                batch.append(self._waiting.popleft())
                keys.update(batch[-1].keys)
            await self._answer(batch, list(keys))

    async def _answer(self, batch: list[_Asked], keys: Sequence[str]) -> None:
        try:
            rows = await self._read(keys)
        except STORAGE_ERRORS as error:
            # The next queries would each wait for the same timeout, one after another.
            _fail([*batch, *self._waiting], error)
            self._waiting.clear()
        except Exception as error:
            if len(batch) == 1:
                _fail(batch, error)
                return
            for asked in batch:  # A key that the driver refuses must fail only the caller that sent it.
                await self._answer([asked], asked.keys)
        else:
            for asked in batch:
                if not asked.rows.done():
                    asked.rows.set_result({key: rows[key] for key in asked.keys if key in rows})


def _fail(batch: list[_Asked], error: Exception) -> None:
    for asked in batch:
        if not asked.rows.done():
            asked.rows.set_exception(error)
