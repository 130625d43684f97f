"""Connections, transactions and migrations."""

import asyncio
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from sqlalchemy import URL, Column, MetaData, PoolProxiedConnection, String, Table, create_engine, event, inspect
from sqlalchemy.exc import OperationalError
from sqlalchemy.orm import Session, sessionmaker

from tinsmith.errors import TinsmithError

from .statement import Direct
from .tables import REVISION, Base

P = ParamSpec("P")
T = TypeVar("T")

LOCK_SECONDS = 30
QUICK_COMMIT_SECONDS = 0.004

# A transaction that reads first and asks for the write lock later fails at once, without waiting.
_BEGIN_WRITE = "BEGIN IMMEDIATE"
_VERSION = Table("alembic_version", MetaData(), Column("version_num", String(32), primary_key=True))


class Database:
    """SQLite in WAL mode, shared by the service and its workers. Rows stay readable after their session."""

    def __init__(self, path: Path) -> None:
        # The threads bound the connections. A bound here could make the event loop wait for one.
        url = URL.create("sqlite", database=str(path))
        self.engine = create_engine(url, connect_args={"timeout": LOCK_SECONDS}, hide_parameters=True, max_overflow=-1)
        event.listen(self.engine, "connect", _configure)
        self._sessions = sessionmaker(self.engine, expire_on_commit=False)
        # SQLite's own wait for its lock sleeps and polls, so threads queue here instead.
        self._write_lock = threading.Lock()
        self._spare: list[PoolProxiedConnection] = []
        self._commit_seconds = 0.0
        """A moving average."""

    @contextmanager
    def direct(self) -> Iterator[Direct]:
        """For the hot path's statements. Each sees the latest commit."""
        try:
            pooled = self._spare.pop()
        except IndexError:
            pooled = self.engine.raw_connection()
        try:
            yield Direct(pooled.driver_connection, self.engine.dialect)
        finally:
            self._spare.append(pooled)

    async def commit(self, change: Callable[[Direct], T], small: bool = True) -> T:
        """From an event loop, run a transaction of the hot path. It is on disk when this returns.

        The hops to a thread and back cost as much as a quick disk's fsync. So a small one runs in place while
        the disk is quick and nobody else is writing.
        """
        if small and self._commit_seconds < QUICK_COMMIT_SECONDS and self._write_lock.acquire(blocking=False):
            try:
                with self.direct() as direct:
                    if _begin_if_free(direct):
                        return self._complete(direct, change)
            finally:
                self._write_lock.release()
        return await asyncio.to_thread(self._commit_patiently, change)

    def _commit_patiently(self, change: Callable[[Direct], T]) -> T:
        with self._write_lock, self.direct() as direct:
            direct.execute(_BEGIN_WRITE)
            return self._complete(direct, change)

    def _complete(self, direct: Direct, change: Callable[[Direct], T]) -> T:
        started = time.perf_counter()
        try:
            result = change(direct)
            direct.execute("COMMIT")
        except BaseException:
            direct.connection.rollback()
            raise
        self._commit_seconds += (time.perf_counter() - started - self._commit_seconds) / 4
        return result

    @contextmanager
    def read(self) -> Iterator[Session]:
        with self._sessions() as session:
            session.connection().exec_driver_sql("BEGIN")
            yield session

    @contextmanager
    def write(self) -> Iterator[Session]:
        """A transaction that is on disk when the block ends."""
        with self._write_lock, self._sessions.begin() as session:
            session.connection().exec_driver_sql(_BEGIN_WRITE)
            yield session

    async def brief(self, read: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """From an event loop, call a function that only reads a few small rows by their keys.

        Readers of a WAL wait for nobody, so this costs less than a hop to a thread. A database across a network
        needs that hop here.
        """
        return read(*args, **kwargs)

    def upgrade(self) -> None:
        """Alembic costs a process 10 MB for good, so it is loaded only for a database of another release."""
        with self.write() as session:
            connection = session.connection()
            if not (tables := inspect(connection).get_table_names()):
                Base.metadata.create_all(connection)
                _VERSION.create(connection)
                connection.execute(_VERSION.insert().values(version_num=REVISION))
                return
            if _VERSION.name in tables and connection.scalar(_VERSION.select()) == REVISION:
                return
        self.migrate()

    def migrate(self) -> None:
        from alembic import command, util
        from alembic.config import Config

        config = Config()
        config.set_main_option("script_location", "tinsmith_migrations:")
        with self.write() as session:
            config.attributes["connection"] = session.connection()
            try:
                command.upgrade(config, "head")
            except util.CommandError as error:
                raise TinsmithError(f"{self.engine.url.database} is from a later release: {error}") from error


def _begin_if_free(direct: Direct) -> bool:
    direct.execute("PRAGMA busy_timeout=0")
    try:
        direct.execute(_BEGIN_WRITE)
    except OperationalError:
        return False
    finally:
        direct.execute(f"PRAGMA busy_timeout={LOCK_SECONDS * 1000}")
    return True


def _configure(connection: Any, _: Any) -> None:
    connection.isolation_level = None  # The driver would otherwise choose when transactions begin.
    for pragma in ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON"):
        connection.execute(f"PRAGMA {pragma}")
