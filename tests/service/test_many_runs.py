"""Calls do no more work for thousands of runs than counting them takes. SQLite counts the steps of its programs."""

import asyncio
import time
from types import SimpleNamespace

import pytest
from sqlalchemy import event, insert

from tinsmith.v1 import service_pb2 as pb
from tinsmith_service.core import Core, Wakeups
from tinsmith_service.core.catalog.anatomy import VERSION
from tinsmith_service.embedded.service import LocalCalls
from tinsmith_service.embedded.store import opened_store
from tinsmith_store.process.settings import Retention
from tinsmith_store.runs.lease import RunLease
from tinsmith_store.store import Store
from tinsmith_store.tables import Checkpoint, Model, Run, Sampler, WorkerState
from tinsmith_store.workers import roster

RUNS, STEPS_TO_COUNT = 3000, 10
KEY = "tml-" + "k" * 40
PAGE = {"limit": 10}
SITES = [{"name": "layer", "part": "attn", "inputs": 1, "outputs": 1, "experts": 0}]
ANATOMY = {"version": VERSION, "model_type": "m", "sites": SITES, "tables": {}, "tied": False}


@pytest.fixture(scope="module")
def growth(tmp_path_factory):
    """Of each call's steps, for each run that is added."""

    def count_step():
        steps[0] += 1

    def add_runs(numbers):
        common = {"tenant_id": caller.tenant_id, "user_metadata": {}, "created_at": 0}
        run = {"request_sha256": "", "base_model": "m", "lora": {"rank": 1}, "seed": 0, "writer_id": ""}
        weights = {"position": 1, "blob": "b", "size_bytes": 1}
        with db.write() as session:
            for table, row in [
                (Run, lambda n: common | run | {"id": f"r{n}", "request_id": str(n), "released_at": time.time()}),
                (Checkpoint, lambda n: common | weights | {"run_id": f"r{n}", "kind": "weights", "name": "a"}),
                (Sampler, lambda n: weights | {"id": f"r{n}:v1", "run_id": f"r{n}"}),
            ]:
                session.execute(insert(table), [row(n) | {"created_at": n} for n in numbers])

    async def measure(name):
        async def counted(call):
            steps[0] = 0
            return await call, steps[0]

        creation = pb.CreateRunRequest(base_model="m", request_id=name, lora={"rank": 1})
        made, create = await counted(core.runs.create(caller, creation))
        operation = {"sequence": 1, "save_checkpoint": {"kind": "CHECKPOINT_KIND_TRAINING", "name": "a"}}

        async def save():
            request = pb.SubmitOperationsRequest(run_id=made.run.id, epoch=1, operations=[operation])
            await core.operations.submit(caller, request)
            [row] = (lease := RunLease(Store(db, blobs), made.run.id, "w")).read_after(0, 1)
            lease.finish_save(row, request.operations[0].save_checkpoint, b"weights", 7)

        calls = {
            "save": save(),
            "get": core.runs.get(caller, pb.GetRunRequest(run_id=made.run.id)),
            "list one run's": core.checkpoints.list(caller, pb.ListCheckpointsRequest(run_id=made.run.id)),
            "list runs": core.runs.list(caller, pb.ListRunsRequest(page=PAGE)),
            "list checkpoints": core.checkpoints.list(caller, pb.ListCheckpointsRequest(page=PAGE)),
        }
        return {"create": create} | {name: (await counted(call))[1] for name, call in calls.items()}

    steps, workers = [0], SimpleNamespace(models=["m"], obstacle=lambda *_, **__: None, tell=lambda *_: None)
    with opened_store(tmp_path_factory.mktemp("many")) as (db, blobs):
        event.listen(db.engine, "checkout", lambda connection, *_: connection.set_progress_handler(count_step, 1))
        core = Core(Store(db, blobs), workers, Wakeups(), LocalCalls(), Retention())
        core.keys.set_first_admin_key(KEY)
        caller = asyncio.run(core.access.authenticate(KEY))
        with db.write() as session:
            session.add(Model(name="m", vocab_size=9, context_length=9, anatomy=ANATOMY))
        roster.join(db, "w", roster.Offer("m"), WorkerState.READY, 3600)
        add_runs(range(20))
        few = asyncio.run(measure("few"))
        add_runs(range(20, 20 + RUNS))
        many = asyncio.run(measure("many"))
    assert all(few.values())
    return {name: (many[name] - few[name]) / RUNS for name in few}


@pytest.mark.parametrize("call", ["create", "save", "get", "list one run's"])
def test_a_call_about_one_run_reads_no_other(growth, call):
    assert growth[call] < 0.1


@pytest.mark.parametrize("call", ["list runs", "list checkpoints"])
def test_a_page_only_counts_the_rest(growth, call):
    assert growth[call] < STEPS_TO_COUNT
