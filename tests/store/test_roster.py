"""Placement, leases and blame."""

import asyncio
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

from tests.support.rows import add_run, join, row
from tinsmith.v1 import sampling_pb2
from tinsmith_service.core.deployment import SampleOrder, WorkerLostError
from tinsmith_service.core.housekeeping import Housekeeping
from tinsmith_service.core.sampling.requests import dispatch
from tinsmith_store.process.settings import Retention
from tinsmith_store.runs.lease import LeaseLostError, PlacedElsewhereError, RunLease
from tinsmith_store.tables import Model, Operation, Run, Worker, WorkerState
from tinsmith_store.workers import roster, sweep
from tinsmith_worker.recovery.membership import Membership
from tinsmith_worker.runs.write_behind import WriteBehind


def placed(store, run_id, asker):
    try:
        return RunLease(store, run_id, asker).run.worker_id
    except PlacedElsewhereError as elsewhere:
        return elsewhere.worker_id


def fall_silent(store, worker):
    roster.renew(store.db, worker, WorkerState.READY, -1)


def die(store, worker):
    fall_silent(store, worker)
    assert roster.reap(store.db, roster.silent_for(0)) == [worker]


def test_racing_runs_spread_over_the_ready_workers_of_their_model_and_stay(store):
    with store.db.write() as session:
        session.add(Model(name="m", vocab_size=1, context_length=1))
    fit = [join(store) for _ in range(3)]
    unfit = [join(store, "other"), join(store, state=WorkerState.LOADING), join(store, state=WorkerState.DRAINING)]
    fall_silent(store, join(store))
    runs = [f"r{number}" for number in range(12)]
    for run_id in runs:
        add_run(store, run_id)
    with ThreadPoolExecutor(6) as pool:
        places = list(pool.map(lambda run_id: placed(store, run_id, unfit[0]), runs))
    assert Counter(places) == dict.fromkeys(fit, 4)
    newcomer = join(store)
    assert [placed(store, run_id, newcomer) for run_id in runs] == places
    assert placed(store, "r", fit[0]) == newcomer


def test_a_worker_keeps_its_runs_until_it_is_declared_dead(store):
    first = join(store)
    lease, second = RunLease(store, "r", first), join(store)
    assert roster.reap(store.db, roster.silent_for(0)) == []
    fall_silent(store, first)
    assert (placed(store, "r", second), sweep.place_orphans(store.db, second, "m")) == (first, {})
    die(store, first)
    with pytest.raises(LeaseLostError):
        lease.store_snapshot(0, b"")
    assert not roster.renew(store.db, first, WorkerState.READY, 60)
    assert [sweep.has_orphans(store.db, model) for model in ("m", "x")] == [True, False]
    assert placed(store, "r", first) == second


@pytest.mark.parametrize(
    ("end", "alone", "blame"),
    [
        (die, None, (1, 0, 0)),
        (die, "r", (0, 1, 0)),
        (die, "r:1:1", (0, 0, 1)),
        (die, "service/1", (0, 0, 0)),
        (lambda store, worker: roster.leave(store.db, worker), "r:1:1", (0, 0, 0)),
    ],
)
def test_a_death_is_blamed_on_what_ran_alone_or_else_on_all_runs_with_work(store, end, alone, blame):
    worker = join(store)
    add_run(store, "idle")
    assert placed(store, "r", worker) == placed(store, "idle", worker)
    roster.set_alone(store.db, worker, alone)
    end(store, worker)
    run, idle = row(store, Run, "r"), row(store, Run, "idle")
    assert (run.deaths, run.replay_attempts, row(store, Operation, "r:1:1").attempts) == blame
    assert (run.worker_id, idle.worker_id, idle.deaths) == (None, None, 0)


@pytest.mark.parametrize(
    ("ends", "alone", "fails"),
    [
        (["shared"] * 2 + ["its own"] * 3, [False] * 2 + [True] * 3, True),
        (["shared"] * 2 + ["its own"] * 2 + ["another's"] * 3, [False] * 2 + [True] * 6, False),
        (["shared"] + ["another's", "drained"] * 3, [False] * 8, False),
    ],
)
def test_a_sample_fails_only_for_deaths_that_it_caused(store, ends, alone, fails):
    ends, tries = iter(ends), []

    class Mortal:
        async def sample(self, order):
            tries.append(order.alone)
            if (end := next(ends, None)) is None:
                return sampling_pb2.SampleOutcome(response={})
            worker = join(store)
            roster.set_alone(store.db, worker, {"its own": "ticket", "another's": "r:1:1"}.get(end))
            roster.leave(store.db, worker) if end == "drained" else die(store, worker)
            raise WorkerLostError(worker, "ticket")

    outcome = asyncio.run(dispatch(store.db, Mortal(), SampleOrder("m", "t", "r:v1", "r", None, np.arange(3), 4, b"")))
    assert (tries, "died 3 times" in outcome.error.message) == (alone, fails)


def test_housekeeping_reaps_at_the_second_sight_and_deletes_no_blob_before(store):
    worker, unnamed = join(store), store.blobs.put("snapshot", b"")
    roster.renew(store.db, worker, WorkerState.READY, -60)
    housekeeping = Housekeeping(store, Retention(blob_grace_seconds=0))
    for state, blobs in [(WorkerState.READY, {unnamed}), (WorkerState.DEAD, set())]:
        housekeeping.sweep()
        assert (row(store, Worker, worker).state, store.blobs.stored_keys()) == (state, blobs)


def test_a_worker_that_could_not_renew_gives_the_others_time(store):
    async def main():
        await membership.join()
        fall_silent(store, first := join(store))
        await membership.reap(store.db)
        assert row(store, Worker, first).state == WorkerState.DEAD
        fall_silent(store, second := join(store))
        with mock.patch.object(roster, "renew", side_effect=[OSError(), True]):
            await membership.become(WorkerState.READY)
        await membership.reap(store.db)
        assert row(store, Worker, second).state == WorkerState.READY

    membership = Membership(store.db, roster.Offer("m"), 60)
    asyncio.run(main())


def test_writes_of_a_run_that_is_lost_in_an_outage_end(store):
    async def main():
        writes = WriteBehind(RunLease(store, "r", worker := join(store)), print)
        writes.add_snapshot(1, mock.Mock())
        roster.free_runs(store.db, worker)
        await asyncio.wait_for(writes.flush(), 30)

    with mock.patch.object(store.blobs, "put", side_effect=OSError) as put:
        asyncio.run(main())
    assert put.call_count == 1
