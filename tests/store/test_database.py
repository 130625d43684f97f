import asyncio
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import MetaData, event, inspect, select, text
from sqlalchemy.exc import OperationalError

from tests.support.rows import row
from tinsmith.errors import TinsmithError
from tinsmith_service.local.program import free_port
from tinsmith_store.database.outage import STORAGE_ERRORS
from tinsmith_store.database.postgres import Postgres
from tinsmith_store.database.sqlite import Sqlite
from tinsmith_store.store import Store
from tinsmith_store.tables import BLOB_COLUMNS, REVISION, Base, Run

embedded_only = pytest.mark.parametrize("mode", ["embedded"], indirect=True)
cluster_only = pytest.mark.parametrize("mode", ["cluster"], indirect=True)


@pytest.mark.parametrize("steps", [("migrate", "upgrade"), ("upgrade", "migrate")], ids=str)
def test_the_migrations_and_a_first_start_build_the_tables_of_the_code(empty_database, steps):
    for step in steps:
        getattr(empty_database, step)()
        with empty_database.read() as session:
            context = MigrationContext.configure(session.connection(), opts={"compare_server_default": True})
            assert (compare_metadata(context, Base.metadata), context.get_current_revision()) == ([], REVISION)
            for name, table in Base.metadata.tables.items():  # Alembic does not compare these.
                key = inspect(session.connection()).get_pk_constraint(name)
                assert (key["name"], key["constrained_columns"]) == (f"pk_{name}", table.primary_key.columns.keys())


@pytest.mark.parametrize("revision", ["0007", "0011"])
def test_every_row_of_an_earlier_schema_comes_through_an_upgrade(empty_database, revision):
    empty_database.migrate(revision)
    first, samples = MetaData(), {str: "x", int: 2**40, float: 0.1, bool: True, bytes: b"\0\xff"}
    with empty_database.write() as session:
        first.reflect(session.connection(), only=lambda name, _: name != "alembic_version")
        rows = {}
        for table in first.sorted_tables:
            rows[table.name] = {c.name: samples.get(c.type.python_type, {"a": "b"}) for c in table.columns}
            if table.name == "comparisons":  # A migration reads this body.
                rows[table.name]["body"] = {"prompt": "Tin?", "models": ["m", "n"], "replies": ["a", "b"]}
            session.execute(table.insert().values(rows[table.name]))
    empty_database.upgrade()
    assert empty_database.revision() == REVISION
    with empty_database.read() as session:
        for name, values in rows.items():
            assert session.execute(select(Base.metadata.tables[name])).mappings().one().items() >= values.items()


def test_upgrades_at_the_same_time_take_turns(empty_database):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: empty_database.upgrade(), range(3)))
    assert empty_database.revision() == REVISION


def test_a_database_from_a_later_release_is_refused(store):
    with store.db.write() as session:
        session.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(TinsmithError, match="later release"):
        store.db.upgrade()


def test_housekeeping_knows_every_column_that_names_a_blob():
    columns = [column for table in Base.metadata.tables.values() for column in table.columns]
    assert {str(c) for c in columns if c.name.endswith("blob")} == {str(c.expression) for c in BLOB_COLUMNS}


def test_a_transaction_that_raises_leaves_nothing(store):
    def change(direct):
        direct.execute("UPDATE runs SET seed = 5")
        raise KeyError

    with pytest.raises(KeyError):
        asyncio.run(store.db.commit(change))
    with pytest.raises(KeyError), store.db.write() as session:
        session.execute(text("UPDATE runs SET seed = 6"))
        raise KeyError
    assert row(store, Run, "r").seed == 0


def test_a_database_out_of_reach_is_an_outage_by_every_way_in(tmp_path):
    for db in (Sqlite(tmp_path / "no" / "folder.db"), Postgres(f"postgresql://127.0.0.1:{free_port()}/none", 1)):
        for way in (db.direct, db.read, db.write):
            with pytest.raises(STORAGE_ERRORS), way():
                pass


@embedded_only
@pytest.mark.parametrize("same_process", [True, False])
def test_a_commit_waits_for_another_writer_without_blocking_the_event_loop(store, tmp_path, same_process):
    async def main():
        with (store if same_process else Store.in_folder(tmp_path)).db.write():
            commit = asyncio.create_task(store.db.commit(lambda direct: direct.execute("UPDATE runs SET seed = 5")))
            await asyncio.sleep(0.01)
            assert not commit.done()
        await commit

    asyncio.run(main())
    assert row(store, Run, "r").seed == 5


@embedded_only
def test_direct_connections_sync_every_commit_and_raise_sqlalchemys_errors(store):
    with store.db.direct() as direct:
        assert direct.execute("PRAGMA synchronous") == [(2,)]
        with pytest.raises(OperationalError):
            direct.execute("SELECT * FROM nothing")


@cluster_only
def test_commits_are_synced_whatever_the_servers_default(store):
    with store.db.direct() as direct:
        direct.execute(f"ALTER DATABASE {store.db.engine.url.database} SET synchronous_commit = off")
    store.db.engine.dispose()
    with store.db.direct() as direct:
        assert direct.execute("SHOW synchronous_commit") == [("on",)]


@cluster_only
@pytest.mark.parametrize("way", ["direct", "session"])
def test_a_process_frozen_in_a_transaction_loses_its_locks_and_sees_an_outage(store, monkeypatch, way):
    monkeypatch.setattr("tinsmith_store.database.postgres.IDLE_TRANSACTION_SECONDS", 0.2)
    store.db.engine.dispose()

    def freeze(execute):
        execute("UPDATE runs SET seed = 5")
        with store.db.write() as other:
            other.execute(text("UPDATE runs SET seed = seed + 1"))

    with pytest.raises(STORAGE_ERRORS):
        if way == "direct":
            asyncio.run(store.db.commit(lambda direct: freeze(direct.execute)))
        else:
            with store.db.write() as session:
                freeze(session.connection().exec_driver_sql)
    assert [row(store, Run, "r").seed for _ in range(3)] == [1] * 3


@cluster_only
def test_a_process_frozen_among_the_rows_of_one_statement_loses_its_locks_too(store, monkeypatch):
    monkeypatch.setattr("tinsmith_store.database.postgres.IDLE_TRANSACTION_SECONDS", 0.2)
    store.db.engine.dispose()

    def rows():
        yield from [(6,), (7,)]
        with store.db.write() as other:
            other.execute(text("UPDATE runs SET seed = seed + 1"))

    def change(direct):
        direct.execute("UPDATE runs SET seed = 5")
        direct.execute("UPDATE runs SET seed = %s", rows(), many=True)

    with pytest.raises(STORAGE_ERRORS):
        asyncio.run(store.db.commit(change))
    assert row(store, Run, "r").seed == 1


def test_sqlite_checkpoints_only_while_no_other_connection_can_commit(tmp_path):
    """A commit during a checkpoint can be lost before SQLite 3.51.3."""
    db, others_could_write = Sqlite(path := tmp_path / "tinsmith.db"), []

    def watch(sql):
        if "wal_checkpoint" in sql:
            with closing(sqlite3.connect(path, timeout=0)) as other, suppress(sqlite3.OperationalError):
                others_could_write.append(False)
                others_could_write[-1] = bool(other.execute("BEGIN IMMEDIATE"))

    event.listen(db.engine, "connect", lambda connection, _: connection.set_trace_callback(watch))
    asyncio.run(db.commit(lambda direct: direct.execute("CREATE TABLE filler (data BLOB)")))
    for _ in range(20):
        asyncio.run(db.commit(lambda direct: direct.execute("INSERT INTO filler VALUES (zeroblob(1000000))")))
    assert len(others_could_write) >= 3 and not any(others_could_write)
    assert (tmp_path / "tinsmith.db-wal").stat().st_size < 6_000_000
    with db.direct() as direct:
        assert direct.execute("PRAGMA wal_autocheckpoint") == [(0,)]
