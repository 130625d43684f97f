"""What wakes a worker that is no lookout. Its safety net is out of reach here, so each wake-up must work by itself."""

import asyncio
from contextlib import asynccontextmanager
from unittest import mock

import pytest
from sqlalchemy import update

from tests.support.rows import join, row
from tinsmith_store.messaging import messages
from tinsmith_store.tables import Worker, WorkerState
from tinsmith_store.workers import roster
from tinsmith_worker import sweeper
from tinsmith_worker.recovery.membership import Membership

HOUR = 3600


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    for name, seconds in {"SHORTEST_PAUSE_SECONDS": 0.01, "SPREAD_SECONDS": 0, "LONGEST_PAUSE_SECONDS": HOUR}.items():
        monkeypatch.setattr(sweeper, name, seconds)


@asynccontextmanager
async def sweeping(store, lookouts_lease=HOUR):
    """Yields a worker between two others, after its first sweep."""
    worker = mock.Mock(runs=mock.AsyncMock(), stop=asyncio.Event(), lookouts=[join(store)])
    await (membership := Membership(store.db, roster.Offer("m"), HOUR)).join()
    await membership.become(WorkerState.READY)
    worker.lookouts.append(join(store))
    for id_ in worker.lookouts:
        roster.renew(store.db, id_, WorkerState.READY, lookouts_lease)
    worker.id, worker.sweeper = membership.id, sweeper.Sweeper(store.db, membership, worker.runs, mock.AsyncMock())
    await worker.sweeper.sweep(worker.stop)
    task = asyncio.create_task(worker.sweeper.keep_sweeping(worker.stop))
    try:
        async with asyncio.timeout(30):
            yield worker
    finally:
        task.cancel()


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


def test_it_rests_until_a_message_asks_for_a_sweep(store):
    async def main():
        async with sweeping(store) as worker:
            with store.db.write() as session:
                session.execute(update(Worker).where(Worker.id == worker.id).values(drain_asked=True))
            await asyncio.sleep(0.2)
            assert (worker.runs.sweep.await_count, worker.stop.is_set()) == (1, False)
            worker.sweeper.handle(messages.Sweep())
            await worker.stop.wait()

    asyncio.run(main())


def test_it_wakes_when_the_leases_of_both_lookouts_run_out_and_takes_their_place(store):
    async def main():
        async with sweeping(store, lookouts_lease=0.3) as worker:
            await until(lambda: {row(store, Worker, id_).state for id_ in worker.lookouts} == {WorkerState.DEAD})
            worker.runs.place_orphans.reset_mock()  # The run `r` stays an orphan, since nothing here places it.
            await until(lambda: worker.runs.place_orphans.await_count > 2)

    asyncio.run(main())


def test_it_sweeps_often_while_redis_is_out_of_reach_and_then_rests_again(store, monkeypatch):
    async def main():
        async with sweeping(store) as worker:
            while worker.runs.sweep.await_count < 5:
                worker.sweeper.handle(messages.Deaf())
                await asyncio.sleep(0.01)
            while worker.runs.sweep.await_count:
                worker.runs.sweep.reset_mock()
                await asyncio.sleep(0.2)

    monkeypatch.setattr(sweeper, "DEAF_SECONDS", 0.1)
    asyncio.run(main())
