import asyncio

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import text
from sqlalchemy.exc import OperationalError

from tinsmith.errors import ConflictError, TinsmithError
from tinsmith.v1 import operations_pb2 as ops
from tinsmith_store import journal
from tinsmith_store.blobs import DamagedBlobError, Payload
from tinsmith_store.lease import Lease, LeaseLostError, runs_with_work
from tinsmith_store.store import Store
from tinsmith_store.tables import BLOB_COLUMNS, REVISION, Base, Kind, Run, Tenant


def append(store, entries):
    return asyncio.run(store.db.commit(lambda direct: journal.append(direct, "r", 1, entries)))


@pytest.fixture
def store(tmp_path):
    """With one run, `r`, that has two pending operations."""
    store = Store.in_folder(tmp_path)
    store.db.upgrade()
    with store.db.write() as session:
        session.add(Tenant(id="t", name="t"))
        session.flush()
        fields = {"request_id": "", "request_sha256": "", "writer_id": "", "lora": {}, "seed": 0, "user_metadata": {}}
        session.add(Run(id="r", tenant_id="t", base_model="m", **fields))
    append(store, [journal.Entry(n, Kind.FREEZE_WEIGHTS, "", Payload(b"", None)) for n in (1, 2)])
    return store


@pytest.mark.parametrize("steps", [("migrate", "upgrade"), ("upgrade", "migrate")])
def test_the_migrations_and_a_first_start_build_the_tables_of_the_code(tmp_path, steps):
    database = Store.in_folder(tmp_path).db
    for step in steps:
        getattr(database, step)()
        with database.read() as session:
            context = MigrationContext.configure(session.connection())
            assert (compare_metadata(context, Base.metadata), context.get_current_revision()) == ([], REVISION)


def test_a_bundle_is_appended_whole_or_not_at_all(store):
    entries = [journal.Entry(n, Kind.ZERO_GRAD, "", Payload(b"", None)) for n in (5, 4)]
    with pytest.raises(ConflictError, match="out of order"):
        append(store, entries)
    assert len(Lease(store, "r").read_after(0, 9)) == 2


@pytest.mark.parametrize("same_process", [True, False])
def test_a_commit_waits_for_another_writer_without_blocking_the_event_loop(store, tmp_path, same_process):
    async def main():
        with (store if same_process else Store.in_folder(tmp_path)).db.write():
            commit = asyncio.create_task(store.db.commit(lambda direct: direct.execute("UPDATE runs SET seed = 5")))
            await asyncio.sleep(0.01)
            assert not commit.done()
        await commit

    asyncio.run(main())
    assert Lease(store, "r").run.seed == 5


def test_direct_connections_sync_every_commit_and_raise_sqlalchemys_errors(store):
    with store.db.direct() as direct:
        assert direct.execute("PRAGMA synchronous") == [(2,)]
        with pytest.raises(OperationalError):
            direct.execute("SELECT * FROM nothing")


def test_a_database_from_a_later_release_is_refused(store):
    with store.db.write() as session:
        session.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(TinsmithError, match="later release"):
        store.db.upgrade()


def test_housekeeping_knows_every_column_that_names_a_blob():
    columns = [column for table in Base.metadata.tables.values() for column in table.columns]
    assert {str(c) for c in columns if c.name.endswith("blob")} == {str(c.expression) for c in BLOB_COLUMNS}


def test_an_earlier_holder_of_a_run_can_record_nothing(store):
    stale, current = Lease(store, "r"), Lease(store, "r")
    operation = stale.read_after(0, 1)[0]
    for write in [
        lambda: asyncio.run(stale.finish(operation, ops.OperationResult())),
        lambda: stale.fail(operation, TinsmithError("no")),
        lambda: stale.finish_freeze(operation),
        lambda: stale.finish_save(operation, ops.SaveCheckpoint(kind="CHECKPOINT_KIND_TRAINING", name="a"), b""),
        lambda: stale.store_sampler("r:v1", b""),
        lambda: stale.store_snapshot(1, b""),
    ]:
        with pytest.raises(LeaseLostError):
            write()
    assert [operation.status for operation in current.read_after(0, 9)] == ["pending"] * 2


def test_a_snapshot_cannot_pass_a_sampler_that_is_not_stored(store):
    lease = Lease(store, "r")
    first, second = lease.read_after(0, 9)
    lease.finish_freeze(first)
    asyncio.run(lease.finish(second, ops.OperationResult()))
    assert (runs_with_work(store, "m"), runs_with_work(store, "other")) == (["r"], [])
    with pytest.raises(RuntimeError, match="must not pass a sampler"):
        lease.store_snapshot(1, b"state")
    lease.store_sampler("r:v1", b"weights")
    lease.store_snapshot(1, b"state")
    assert runs_with_work(store, "m") == []
    assert [operation.request for operation in lease.read_after(0, 9)] == [None, b""]


@pytest.mark.parametrize(
    ("damage", "words"), [(lambda f: f.write_bytes(b"dat"), "damaged"), (lambda f: f.unlink(), "missing")]
)
def test_a_blob_comes_back_whole_or_not_at_all(store, tmp_path, damage, words):
    key, again = store.blobs.put("x", b"data"), store.blobs.put("x", b"data")
    damage(tmp_path / "blobs" / key)
    assert store.blobs.get(again) == b"data"
    with pytest.raises(DamagedBlobError, match=words):
        store.blobs.get(key)
