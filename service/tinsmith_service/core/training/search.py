"""Finding runs by words.

The words are matched here and not in SQL, where only PostgreSQL knows the case of letters beyond ASCII, and where it
cannot take apart JSON that holds a NUL.
"""

from collections.abc import Sequence

from sqlalchemy import ColumnElement, bindparam, select
from sqlalchemy.orm import Session

from tinsmith.v1.runs_pb2 import RunRecord
from tinsmith_store.tables import Run

from ..validation.checks import in_range

MAX_WORDS = 16
MIN_ID_PART = 6
"""A shorter word, such as `run` or `32`, is in many ids by chance."""


def having_words(session: Session, search: str, among: Sequence[ColumnElement[bool]]) -> ColumnElement[bool]:
    """Matches those of the runs `among` that have every word of `search`."""
    in_range("the number of words in search", len(words := search.casefold().split()), 0, MAX_WORDS)
    query = select(Run.id, Run.job_id, Run.record, Run.user_metadata, Run.name, Run.sweep, Run.base_model)
    found = []
    for id_, job_id, packed, metadata, *labels in session.execute(query.where(*among)):
        record = RunRecord.FromString(packed or b"")
        text = " ".join(filter(None, [*labels, record.recipe, record.role, *metadata.values()])).casefold()
        ids = f"{id_} {job_id or ''}"
        if all(word in text or (len(word) >= MIN_ID_PART and word in ids) for word in words):
            found.append(id_)
    return one_of(found)


def one_of(run_ids: Sequence[str]) -> ColumnElement[bool]:
    """The ids are written into the SQL, since a statement can have only so many parameters."""
    return Run.id.in_(bindparam("ids", run_ids, literal_execute=True, unique=True))
