"""Statements of the hot path. SQLAlchemy writes their SQL once, and the driver runs it.

Running a statement through SQLAlchemy takes ten times as long as SQLite does, and a round trip has a dozen.
"""

from collections import namedtuple
from typing import Any, NamedTuple

from sqlalchemy import Dialect, Insert, Select, Update
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session


class Direct(NamedTuple):
    """A connection of the database's driver."""

    connection: Any
    dialect: Dialect

    def execute(self, sql: str, parameters: Any = ()) -> list[Any]:
        driver_error = self.dialect.loaded_dbapi.Error
        try:
            cursor = self.connection.execute(sql, parameters)
            return cursor.fetchall() if cursor.description else []
        except driver_error as error:
            raise DBAPIError.instance(sql, None, error, driver_error) from error


class Statement:
    """Only for values that a driver takes and gives as they are: text, bytes and numbers. No defaults are filled in."""

    def __init__(self, statement: "Select[*tuple[Any, ...]] | Insert | Update") -> None:
        self._statement = statement
        self._row: Any = namedtuple("Row", map(str, statement.exported_columns.keys()))  # type: ignore[misc]
        self._compiled: dict[str, tuple[str, dict[str, Any], list[str] | None]] = {}

    def run(self, via: Direct | Session, **parameters: Any) -> list[Any]:
        """The rows as named tuples. With a session, it is part of that session's transaction."""
        if isinstance(via, Session):
            via = Direct(via.connection().connection.driver_connection, via.connection().dialect)
        if via.dialect.name not in self._compiled:
            compiled: Any = self._statement.compile(dialect=via.dialect)
            constants = {name: value for name, value in compiled.params.items() if not compiled.binds[name].required}
            self._compiled[via.dialect.name] = str(compiled), constants, compiled.positiontup
        sql, constants, order = self._compiled[via.dialect.name]
        values = constants | parameters
        rows = via.execute(sql, values if order is None else [values[name] for name in order])
        return [self._row(*row) for row in rows]

    def first(self, via: Direct | Session, **parameters: Any) -> Any | None:
        return next(iter(self.run(via, **parameters)), None)
