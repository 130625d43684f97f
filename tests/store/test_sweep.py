"""What a worker's sweep finds, and that a crowd of workers placing runs holds nobody else up."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import text, update

from tests.support.rows import add_run, append, join, row
from tests.support.services import wait_for
from tinsmith_store.blobs import Payload
from tinsmith_store.runs import journal
from tinsmith_store.runs.lease import RunLease
from tinsmith_store.tables import Kind, Model, Run, Worker, WorkerRole, WorkerState
from tinsmith_store.workers import roster, sweep

cluster_only = pytest.mark.parametrize("mode", ["cluster"], indirect=True)


@pytest.fixture(autouse=True)
def model_row(store):
    with store.db.write() as session:
        session.add(Model(name="m", vocab_size=1, context_length=1))


def add_work(store, run_id, sequence=1):
    return append(store, [journal.Entry(sequence, Kind.ZERO_GRAD, "", Payload(b"", None))], run_id)


def findings(store, worker, model):
    outlook = sweep.outlook(store.db, worker, model)
    return outlook.drain_asked, outlook.lease_left < 0, outlook.split_roles, sweep.has_orphans(store.db, model)


def test_a_sweep_shows_a_drain_a_silent_worker_and_orphans_to_whom_they_concern(store):
    first, second, stranger = join(store), join(store), join(store, "other")
    assert findings(store, first, "m") == (False, False, False, True)
    RunLease(store, "r", first)
    assert findings(store, first, "m") == (False,) * 4
    roster.renew(store.db, second, WorkerState.READY, -1)
    with store.db.write() as session:
        session.execute(update(Worker).where(Worker.id == first).values(drain_asked=True))
    assert findings(store, first, "m") == (True, True, False, False)
    assert findings(store, stranger, "other") == (False,) * 4


def test_the_lookouts_are_the_oldest_and_the_newest_worker_that_can_sweep(store):
    def lookouts():
        return [sweep.outlook(store.db, worker, "m").lookout for worker in workers]

    workers = [*(join(store) for _ in range(4)), join(store, state=WorkerState.LOADING)]
    join(store, "other")
    assert lookouts() == [True, False, False, True, False]
    roster.renew(store.db, workers[0], WorkerState.READY, -1)
    roster.leave(store.db, workers[3])
    assert lookouts() == [False, True, True, False, False]


@pytest.mark.parametrize("role", [WorkerRole.TRAIN, WorkerRole.SAMPLE])
def test_roles_count_as_split_from_when_such_a_worker_begins_to_load_until_it_leaves(store, role):
    worker = join(store)
    roster.join(store.db, "special", roster.Offer("m", role), WorkerState.LOADING, 60)
    assert [sweep.outlook(store.db, worker, model).split_roles for model in ("m", "other")] == [True, False]
    roster.leave(store.db, "special")
    assert not sweep.outlook(store.db, worker, "m").split_roles


def test_a_run_whose_only_work_is_an_unstored_sampler_is_an_orphan_even_if_it_names_a_worker_that_is_gone(store):
    lease = RunLease(store, "r", first := join(store))
    for freeze in lease.read_after(0, 9):
        lease.finish_freeze(freeze, 0, hold=False)
    with store.db.write() as session:  # As when it was placed there while the worker was being declared dead.
        session.execute(update(Worker).where(Worker.id == first).values(state=WorkerState.DEAD))
    assert sweep.place_orphans(store.db, first, "m") == {}
    second = join(store)
    assert sweep.has_orphans(store.db, "m")
    assert sweep.place_orphans(store.db, second, "m") == {"r": second}


def test_workers_that_sweep_together_place_each_orphan_once_and_evenly(store):
    def sweep_all(worker):
        found = []
        while placed := sweep.place_orphans(store.db, worker, "m"):
            found += placed.items()
        return found

    workers, runs = [join(store) for _ in range(4)], [f"r{n}" for n in range(39)]
    add_run(store, "idle")
    for run_id in runs:
        add_run(store, run_id)
        add_work(store, run_id)
    with ThreadPoolExecutor(4) as pool:
        places = [place for found in pool.map(sweep_all, workers) for place in found]
    assert sorted(run_id for run_id, _ in places) == sorted(["r", *runs])
    assert Counter(worker for _, worker in places) == dict.fromkeys(workers, 10)
    assert [len(sweep.own_runs(store.db, worker)) for worker in workers] == [10] * 4


@cluster_only
def test_a_placement_that_waits_its_turn_holds_up_neither_the_client_nor_a_sweep(store):
    def is_waiting():
        with store.db.read() as session:
            waits = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
            return session.scalar(text(waits))

    worker = join(store)
    with ThreadPoolExecutor(1) as pool, store.db.write() as other_placement:
        roster.lock_placements(other_placement, "m")
        taking = pool.submit(RunLease, store, "r", worker)
        wait_for(is_waiting)
        assert add_work(store, "r", 3).worker_id is None
        assert sweep.place_orphans(store.db, worker, "m") == {}
        assert not taking.done()
    assert taking.result().run.worker_id == row(store, Run, "r").worker_id == worker


@cluster_only
def test_a_sweep_keeps_no_plan_from_when_the_tables_were_small(store):
    store.db.engine.dispose()
    for _ in range(10):
        sweep.own_runs(store.db, "")
        sweep.has_orphans(store.db, "m")
    with store.db.direct() as direct:
        assert direct.execute("SELECT statement FROM pg_prepared_statements") == []
