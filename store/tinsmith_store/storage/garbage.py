"""Tracks which blobs may be deleted. A restored database has no rows for newer blobs, and so never deletes them."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, TypeVar

from sqlalchemy import ColumnElement, bindparam, delete, exists, insert, or_, update
from sqlalchemy.orm import Session

from ..database import Database
from ..database.dialects import Now
from ..database.statement import Statement
from ..tables import BLOB_COLUMNS, Blob

T = TypeVar("T")

BATCH = 500
NAMED = or_(*(exists().where(column == Blob.key) for column in BLOB_COLUMNS))

_RECORD = Statement(insert(Blob).values(key=bindparam("key"), size_bytes=bindparam("size")))


def record(db: Database, key: str, size_bytes: int) -> None:
    """Add a new blob's row. Called before the blob becomes visible under its key."""
    db.write_one(_RECORD, key=key, size=size_bytes)


def drop(session: Session, keys: Iterable[str | None]) -> None:
    """Note that a row no longer refers to these blobs. Housekeeping deletes those that no other row refers to."""
    for batch in batches(sorted(set(filter(None, keys)))):
        dropping = update(Blob).where(Blob.key.in_(batch)).values(unnamed_since=Now(), dropped=True)
        session.execute(dropping, execution_options={"synchronize_session": False})


def delete_rows(session: Session, table: Any, *where: ColumnElement[bool]) -> int:
    """Delete the matching rows, and `drop` the blobs that they refer to. Returns the number of rows."""
    deleting = delete(table).where(*where).returning(*(column for column in BLOB_COLUMNS if column.class_ is table))
    rows = session.execute(deleting, execution_options={"synchronize_session": False}).all()
    drop(session, chain.from_iterable(rows))
    return len(rows)


def batches(items: Sequence[T]) -> Iterator[Sequence[T]]:
    return (items[start : start + BATCH] for start in range(0, len(items), BATCH))
