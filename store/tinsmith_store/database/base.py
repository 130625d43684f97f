"""The interface that SQLite and PostgreSQL share, and schema migrations."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from contextvars import copy_context
from functools import partial
from typing import Any, ParamSpec, TypeVar

from sqlalchemy import Column, Engine, MetaData, PoolProxiedConnection, String, Table, inspect
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session, sessionmaker

from tinsmith.errors import TinsmithError

from ..disk import Disk
from ..tables import REVISION, Base
from .statement import ByKeys, Direct, Statement

P = ParamSpec("P")
T = TypeVar("T")

LOCK_SECONDS = 30

_VERSION = Table("alembic_version", MetaData(), Column("version_num", String(32), primary_key=True))


class Database(ABC):
    """A database with two sets of methods. Choose between them by how often the query runs.

    | The query runs | To read | To write | From an event loop |
    |---|---|---|---|
    | For every operation or sample | `direct` | `commit`, `write_one` | Read through `look_up` or `call_small` |
    | Less often | `read` | `write` | Use `call` |

    `direct` and `commit` run precompiled `Statement`s, since the ORM would cost ten times as much as the query. The
    driver is in autocommit mode, and transactions are begun explicitly. Rows stay readable after their session.

    SQLite allows one writer at a time, but PostgreSQL allows many. So a writer locks the rows that its decision depends
    on, always in this order: worker, model, job, run, tenant, usage.
    """

    _BEGIN_READ: str
    disk: Disk | None = None

    def __init__(self, engine: Engine, name: str, threads: int) -> None:
        self.engine, self.name = engine, name
        self._sessions = sessionmaker(engine, expire_on_commit=False)
        # A dedicated thread pool, so that a blob store that hangs cannot hold up a query.
        self._threads = ThreadPoolExecutor(threads, "database")

    @abstractmethod
    def direct(self) -> AbstractContextManager[Direct]:
        """A driver connection for the hot path's statements. Each statement sees the latest commit."""

    @abstractmethod
    def write(self) -> AbstractContextManager[Session]:
        """A transaction that is on disk when the block ends."""

    @abstractmethod
    async def commit(self, change: Callable[[Direct], T], small: bool = True) -> T:
        """From an event loop, run a transaction of the hot path. It is on disk when this returns."""

    @contextmanager
    def read(self) -> Iterator[Session]:
        """A read transaction, whose queries all see the same snapshot of the database."""
        with self._sessions() as session:
            session.connection().exec_driver_sql(self._BEGIN_READ)
            yield session

    def write_one(self, statement: Statement, **parameters: Any) -> list[Any]:
        """Run a statement as a transaction of its own, and return its rows."""
        with self.write() as session:
            return statement.run(session, **parameters)

    async def call(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """From an event loop, call a function that uses one connection at a time, and no blob."""
        # The context is copied so that the function's log lines carry the caller's ids.
        return await asyncio.get_running_loop().run_in_executor(
            self._threads, copy_context().run, partial(work, *args, **kwargs)
        )

    async def call_small(self, read: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Like `call`, for a function that only reads a few small rows by their keys."""
        return await self.call(read, *args, **kwargs)

    @abstractmethod
    async def look_up(self, query: ByKeys, keys: Sequence[str]) -> dict[str, Any]:
        """From an event loop, read a few small rows as of now. Keys without a row are left out."""

    def revision(self) -> str | None:
        with self.read() as session:
            return _revision(session)

    def upgrade(self) -> None:
        """Create or migrate the schema.

        Alembic permanently adds 10 MB to a process, so it is imported only if the schema is from another release.
        """
        with self._changing_schema() as session:
            connection = session.connection()
            if not inspect(connection).get_table_names():
                Base.metadata.create_all(connection)
                _VERSION.create(connection)
                connection.execute(_VERSION.insert().values(version_num=REVISION))
            if _revision(session) == REVISION:
                return
        self.migrate()

    def migrate(self, revision: str = "head") -> None:
        from alembic import command, util
        from alembic.config import Config

        config = Config()
        config.set_main_option("script_location", "tinsmith_migrations:")
        with self._changing_schema() as session:
            config.attributes["connection"] = session.connection()
            try:
                command.upgrade(config, revision)
            except util.CommandError as error:
                raise TinsmithError(f"{self.name} is from a later release, or from none: {error}") from error

    def _rows(self, query: ByKeys, keys: Sequence[str]) -> dict[str, Any]:
        with self.direct() as direct:
            return query.run(direct, keys)

    def _connect(self) -> PoolProxiedConnection:
        """Unlike the rest of SQLAlchemy, `raw_connection` lets the driver's own errors through."""
        driver_error = self.engine.dialect.loaded_dbapi.Error
        try:
            return self.engine.raw_connection()
        except driver_error as error:
            raise DBAPIError.instance(None, None, error, driver_error) from error

    def _changing_schema(self) -> AbstractContextManager[Session]:
        return self.write()


def _revision(session: Session) -> str | None:
    return session.scalar(_VERSION.select()) if inspect(session.connection()).has_table(_VERSION.name) else None
