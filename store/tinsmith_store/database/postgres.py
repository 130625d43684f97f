"""PostgreSQL, shared by all processes of a cluster."""

import asyncio
import itertools
import selectors
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import psycopg
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy import URL, create_engine, event, func, select
from sqlalchemy.exc import DBAPIError, InvalidatePoolError
from sqlalchemy.orm import Session

from .base import LOCK_SECONDS, Database
from .lookups import SharedLookups
from .statement import ByKeys, Direct, Statement, execute_as_one

T = TypeVar("T")

IDLE_TRANSACTION_SECONDS = 10
"""Without this timeout, a process frozen in a transaction would keep its locks, and no worker could take its runs."""
SCHEMA_LOCK = int.from_bytes(b"tinsmith")

_BEGIN_WRITE = "BEGIN ISOLATION LEVEL READ COMMITTED"
# Without these, a connection to a host that vanished would wait for hours. The URL can override them.
_TIMEOUTS = {"connect_timeout": "5", "keepalives_idle": "10", "keepalives_interval": "5", "tcp_user_timeout": "20000"}
_READER_SETTINGS = "in_hot_standby", "default_transaction_read_only"


class BadUrlError(ValueError):
    """An invalid database URL. The message never quotes the URL, which may hold a password."""


class Postgres(Database):
    """Connects only to a writable server. A read-only standby would refuse every write, and might return stale rows."""

    _BEGIN_READ = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"

    def __init__(self, url: str, connections: int) -> None:
        options = _TIMEOUTS | _parse(url) | {"target_session_attrs": "read-write"}
        self._refused = False
        self._lookups: dict[tuple[ByKeys, asyncio.AbstractEventLoop], SharedLookups] = {}
        engine = create_engine(
            URL.create("postgresql+psycopg", database=options.get("dbname")),
            connect_args=options,
            isolation_level="AUTOCOMMIT",
            pool_size=connections,
            max_overflow=0,
            pool_use_lifo=True,
            hide_parameters=True,
        )
        event.listen(engine, "connect", _configure)
        event.listen(engine, "checkout", self._check_pooled)
        event.listen(engine, "do_executemany", _execute_many)
        # `_execute_many` reports only the first statement's row count.
        engine.dialect.supports_sane_multi_rowcount = False
        super().__init__(engine, f"the database at {_place(options)}", connections)

    @contextmanager
    def direct(self) -> Iterator[Direct]:
        pooled = self._connect()
        connection: Any = pooled.driver_connection
        try:
            with self._noting_refusal():
                yield Direct(connection, self.engine.dialect)
        finally:
            if connection.closed:
                pooled.invalidate()
            pooled.close()  # Rolls back a transaction that was left open.

    @contextmanager
    def write(self) -> Iterator[Session]:
        with self._noting_refusal(), self._sessions.begin() as session:
            session.connection().exec_driver_sql(_BEGIN_WRITE)
            yield session

    def write_one(self, statement: Statement, **parameters: Any) -> list[Any]:
        """Without BEGIN and COMMIT, the server is woken once and not three times."""
        with self.direct() as direct:
            return statement.run(direct, **parameters)

    async def look_up(self, query: ByKeys, keys: Sequence[str]) -> dict[str, Any]:
        """The switch to a thread and the round trip cost far more than a row does, so callers share them."""
        if (which := (query, asyncio.get_running_loop())) not in self._lookups:
            self._lookups[which] = SharedLookups(lambda some: self.call(self._rows, query, some))
        return await self._lookups[which].find(keys)

    async def commit(self, change: Callable[[Direct], T], small: bool = True) -> T:
        return await self.call(self._commit, change)

    def _commit(self, change: Callable[[Direct], T]) -> T:
        with self.direct() as direct:
            direct.execute(_BEGIN_WRITE)
            result = change(direct)
            direct.execute("COMMIT")
        return result

    @contextmanager
    def _changing_schema(self) -> Iterator[Session]:
        with self.write() as session:
            session.connection().exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")
            session.execute(select(func.pg_advisory_xact_lock(SCHEMA_LOCK)))
            yield session

    @contextmanager
    def _noting_refusal(self) -> Iterator[None]:
        try:
            yield
        except DBAPIError as error:
            self._refused |= isinstance(error.orig, psycopg.errors.ReadOnlySqlTransaction)
            raise

    def _check_pooled(self, connection: Any, record: Any, _: Any) -> None:
        """On checkout, discard the pool's connections if their server has hung up or become read-only.

        A server reports a change of role with its next answer. Behind a pooler, a refused write may be the only sign.
        """
        if "used" not in record.info:  # A new connection, which libpq has just checked.
            record.info["used"] = True
        elif self._refused or "on" in map(connection.info.parameter_status, _READER_SETTINGS):
            self._refused = False
            raise InvalidatePoolError("the server takes no writes")
        elif _hung_up(connection):
            raise InvalidatePoolError("the server closed the connection")


def _hung_up(connection: Any) -> bool:
    """A server writes to an idle connection only to close it. Unlike `pool_pre_ping`, this costs no round trip."""
    with selectors.PollSelector() as selector:
        selector.register(connection, selectors.EVENT_READ)
        return bool(selector.select(0))


def _parse(url: str) -> dict[str, Any]:
    """Parse the URL with libpq, so that it means the same here as in psql."""
    try:
        return conninfo_to_dict(url)
    except (psycopg.ProgrammingError, UnicodeError) as error:
        words = str(error).strip() if isinstance(error, psycopg.Error) else "the URL is not UTF-8"
        names_an_option = words.startswith("invalid URI query parameter")
        raise BadUrlError(words if names_an_option else words.partition('"')[0].rstrip(": ")) from None


def _place(options: dict[str, Any]) -> str:
    hosts, ports = (options.get("host") or options.get("hostaddr", "")).split(","), options.get("port", "").split(",")
    named = (f"[{host}]" if ":" in host else host for host in hosts)
    servers = (f"{host}:{port}" if port else host for host, port in zip(named, itertools.cycle(ports)))
    return f"{','.join(servers)}/{options.get('dbname', '')}"


def _execute_many(cursor: Any, sql: str, rows: Any, _: Any) -> bool:
    execute_as_one(cursor, sql, rows)
    return True


def _configure(connection: Any, _: Any) -> None:
    connection.execute(f"SET lock_timeout = '{LOCK_SECONDS}s'")
    connection.execute(f"SET idle_in_transaction_session_timeout = '{IDLE_TRANSACTION_SECONDS}s'")
    connection.execute("SET default_transaction_isolation = 'read committed'")  # For `write_one`.
    # An acknowledgement promises that the operation is on disk. Any server setting other than off is kept.
    if connection.execute("SHOW synchronous_commit").fetchone() == ("off",):
        connection.execute("SET synchronous_commit = on")
