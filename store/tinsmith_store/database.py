"""Connections, transactions and migrations."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from sqlalchemy import URL, Connection, create_engine, event
from sqlalchemy.orm import Session, sessionmaker

from tinsmith.errors import TinsmithError

P = ParamSpec("P")
T = TypeVar("T")


class Database:
    """SQLite in WAL mode, shared by the service and its workers. Rows stay readable after their session."""

    def __init__(self, path: Path) -> None:
        self.engine = create_engine(
            URL.create("sqlite", database=str(path)), connect_args={"timeout": 30}, hide_parameters=True
        )
        event.listen(self.engine, "connect", _configure)
        event.listen(self.engine, "begin", _begin)
        self._reader = sessionmaker(self.engine, expire_on_commit=False)
        self._writer = sessionmaker(self.engine.execution_options(writes=True), expire_on_commit=False)
        # SQLite's own wait for its lock sleeps and polls, so threads queue here instead.
        self._write_lock = threading.Lock()

    @contextmanager
    def read(self) -> Iterator[Session]:
        with self._reader() as session:
            yield session

    @contextmanager
    def write(self) -> Iterator[Session]:
        """A transaction that is on disk when the block ends."""
        with self._write_lock, self._writer.begin() as session:
            yield session

    async def brief(self, read: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """From an event loop, call a function that only reads a few small rows by their keys.

        Readers of a WAL wait for nobody, so this costs less than a hop to a thread. A database across a network
        needs that hop here.
        """
        return read(*args, **kwargs)

    def upgrade(self) -> None:
        from alembic import command, util  # Slow to import, and workers never migrate.
        from alembic.config import Config

        config = Config()
        config.set_main_option("script_location", "tinsmith_migrations:")
        with self.write() as session:
            config.attributes["connection"] = session.connection()
            try:
                command.upgrade(config, "head")
            except util.CommandError as error:
                raise TinsmithError(f"{self.engine.url.database} is from a later release: {error}") from error


def _configure(connection: Any, _: Any) -> None:
    connection.isolation_level = None  # The driver would otherwise choose when transactions begin.
    for pragma in ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON"):
        connection.execute(f"PRAGMA {pragma}")


def _begin(connection: Connection) -> None:
    # A transaction that reads first and asks for the write lock later fails at once, without waiting.
    connection.exec_driver_sql("BEGIN IMMEDIATE" if connection.get_execution_options().get("writes") else "BEGIN")
