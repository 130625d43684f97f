"""Lookups share queries, and must still answer each caller as if it had asked alone."""

import asyncio

import pytest
from sqlalchemy import select
from sqlalchemy.exc import DataError

from tests.support.rows import add_run
from tinsmith_store.database.lookups import MOST_KEYS, SharedLookups
from tinsmith_store.database.statement import ByKeys
from tinsmith_store.tables import Run

RUNS = ByKeys(select(Run.id, Run.request_id))


class Table:
    """Each query sees the rows as of its start, and ends once `open` is set."""

    def __init__(self, **rows):
        self.rows, self.queries, self.failure = rows, [], None
        self.asked, self.open = asyncio.Event(), asyncio.Event()
        self.find = SharedLookups(self._read).find

    async def held_query(self, key):
        task = asyncio.create_task(self.find([key]))
        await self.asked.wait()
        return task

    async def _read(self, keys):
        found = {key: self.rows[key] for key in keys if key in self.rows}
        self.queries.append(sorted(keys))
        self.asked.set()
        await self.open.wait()
        if self.failure:
            raise self.failure
        return found


def test_callers_share_the_next_query_and_never_one_that_began_before_their_call():
    async def main():
        table = Table(key="valid", other="valid")
        first = await table.held_query("key")
        table.rows["key"] = "revoked"
        later = [asyncio.create_task(table.find(keys)) for keys in (["key"], ["other", "none"], ["key"])]
        await asyncio.sleep(0)
        later.pop().cancel()
        table.open.set()
        assert await asyncio.gather(first, *later) == [{"key": "valid"}, {"key": "revoked"}, {"other": "valid"}]
        assert table.queries == [["key"], ["key", "none", "other"]]

    asyncio.run(main())


def test_an_outage_fails_all_who_wait_after_one_query_and_nobody_later():
    async def main():
        table = Table(key="valid")
        waiting = [await table.held_query("key"), *(asyncio.create_task(table.find([str(n)])) for n in range(99))]
        await asyncio.sleep(0)
        table.failure = OSError()
        table.open.set()
        assert await asyncio.gather(*waiting, return_exceptions=True) == [table.failure] * 100
        table.failure = None
        assert (await table.find(["key"]), len(table.queries)) == ({"key": "valid"}, 2)

    asyncio.run(main())


def test_a_huge_key_holds_up_nobody_else():
    async def main():
        table, huge = Table(key="valid"), "k" * 2**20
        waiting = [await table.held_query(huge), asyncio.create_task(table.find(["key"]))]
        for _ in range(5):
            await asyncio.sleep(0)
        assert table.queries[1:] == [["key"]]
        table.open.set()
        assert await asyncio.gather(*waiting) == [{}, {"key": "valid"}]

    asyncio.run(main())


def test_many_callers_each_get_their_own_rows(store):
    async def main():
        return await asyncio.gather(*(store.db.look_up(RUNS, keys) for keys in asked))

    add_run(store, "s")
    asked = [["r"], ["s", "none", "r"], ["none"], [*map(str, range(MOST_KEYS)), "s"]] * 20
    expected = [{"r": ("r", "r")}, {"r": ("r", "r"), "s": ("s", "s")}, {}, {"s": ("s", "s")}] * 20
    assert asyncio.run(main()) == expected


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["cluster"], indirect=True)
def test_a_key_that_the_driver_refuses_fails_only_its_caller(store):
    async def main():
        return await asyncio.gather(*(store.db.look_up(RUNS, [key]) for key in "r\0r"), return_exceptions=True)

    before, refused, after = asyncio.run(main())
    assert (before, type(refused), after) == ({"r": ("r", "r")}, DataError, {"r": ("r", "r")})
