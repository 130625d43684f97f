"""Statements of the hot path. SQLAlchemy writes their SQL once, and the driver runs it.

Running a statement through SQLAlchemy takes ten times as long as SQLite's own work, and a client's round trip runs
about a dozen statements.
"""

from collections import namedtuple
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Delete, Dialect, Insert, Select, Update, bindparam
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session


class Direct(NamedTuple):
    """A connection of the database's driver."""

    connection: Any
    dialect: Dialect

    def execute(self, sql: str, parameters: Any = (), many: bool = False, replan: bool = False) -> list[Any]:
        driver_error = self.dialect.loaded_dbapi.Error
        try:
            cursor = self.connection.cursor()
            if self.dialect.name != "postgresql":
                (cursor.executemany if many else cursor.execute)(sql, parameters)
                return list(cursor)
            if many:
                execute_as_one(cursor, sql, parameters)
            else:
                cursor.execute(sql, parameters, prepare=False if replan else None)
            # psycopg's `description` would build an object for each column.
            return cursor.fetchall() if cursor.pgresult.nfields else []
        except driver_error as error:
            raise DBAPIError.instance(sql, None, error, driver_error) from error


def execute_as_one(cursor: Any, sql: str, rows: Iterable[Any]) -> None:
    """Send the statement for all rows in one message to PostgreSQL. psycopg's `executemany` would use a pipeline.

    Inside a pipeline a session never counts as idle, so a process that froze there would keep its locks for good.
    """
    from psycopg import ClientCursor

    with ClientCursor(cursor.connection) as binder:
        cursor.execute(";".join(binder.mogrify(sql, row) for row in rows), prepare=False)


class _Compiled(NamedTuple):
    sql: str
    constants: dict[str, Any]
    order: list[str] | None
    row: Any

    def bind(self, parameters: dict[str, Any]) -> Any:
        values = self.constants | parameters
        return values if self.order is None else [values[name] for name in self.order]


class Statement:
    """A statement that is compiled once for each dialect.

    Values must need no conversion for the driver: text, bytes and numbers. Column defaults are not filled in.
    """

    def __init__(
        self,
        statement: "Select[*tuple[Any, ...]] | Insert | Update | Delete | Callable[[Dialect], Any]",
        replan: bool = False,
    ) -> None:
        """Set `replan` for searches, or PostgreSQL would keep a query plan from when the tables were empty."""
        self._statement, self._replan = statement, replan
        self._compiled: dict[str, _Compiled] = {}

    def run(self, via: Direct | Session, **parameters: Any) -> list[Any]:
        """Returns the rows as named tuples. Given a session, the statement runs in that session's transaction."""
        direct = _direct(via)
        compiled = self._compile(direct.dialect)
        rows = direct.execute(compiled.sql, compiled.bind(parameters), replan=self._replan)
        return [compiled.row(*each) for each in rows]

    def run_many(self, via: Direct | Session, parameters: Iterable[dict[str, Any]]) -> None:
        """Run the statement once for each set of parameters, without a round trip for each."""
        direct = _direct(via)
        compiled = self._compile(direct.dialect)
        if bound := [compiled.bind(each) for each in parameters]:
            direct.execute(compiled.sql, bound, many=True)

    def first(self, via: Direct | Session, **parameters: Any) -> Any | None:
        return next(iter(self.run(via, **parameters)), None)

    def _compile(self, dialect: Dialect) -> _Compiled:
        if dialect.name in self._compiled:
            return self._compiled[dialect.name]
        statement: Any = self._statement(dialect) if callable(self._statement) else self._statement
        compiled = statement.compile(dialect=dialect)
        constants = {name: value for name, value in compiled.params.items() if not compiled.binds[name].required}
        row = namedtuple("Row", map(str, statement.exported_columns.keys()))  # type: ignore[misc]
        self._compiled[dialect.name] = _Compiled(str(compiled), constants, compiled.positiontup, row)
        return self._compiled[dialect.name]


class ByKeys:
    """A query for the rows whose first column, which is unique, has one of several values."""

    def __init__(self, query: "Select[*tuple[Any, ...]]") -> None:
        self._query = query
        self._statements: dict[int, Statement] = {}

    def run(self, via: Direct | Session, keys: Sequence[str]) -> dict[str, Any]:
        """Returns the rows by key."""
        count = 1 << (len(keys) - 1).bit_length()  # Padded, so that a few statements serve all lengths.
        if count not in self._statements:
            among = self._query.selected_columns[0].in_([bindparam(f"key{n}") for n in range(count)])
            self._statements[count] = Statement(self._query.where(among))
        rows = self._statements[count].run(via, **{f"key{n}": keys[n % len(keys)] for n in range(count)})
        return {row[0]: row for row in rows}


def _direct(via: Direct | Session) -> Direct:
    if isinstance(via, Direct):
        return via
    connection = via.connection()
    return Direct(connection.connection.driver_connection, connection.dialect)
