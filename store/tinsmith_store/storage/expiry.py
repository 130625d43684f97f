"""Expires unnamed samplers and the old part of a journal. Both expire sooner when storage is short.

Callers may hold a tenant's lock, which comes after a run's in the lock order. So locked rows are skipped, to avoid a
deadlock.
"""

import time
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, exists, func, or_, select, update
from sqlalchemy.orm import Session, aliased

from ..tables import ROW_BYTES, Blob, Checkpoint, Operation, Run, Sampler
from . import garbage

SPARED_SAMPLERS = 4
"""An open run can always keep this many samplers, so that a training loop continues however short storage is."""

SAVED = exists().where(Checkpoint.run_id == Sampler.run_id, Checkpoint.position == Sampler.position)

_other = aliased(Sampler)
_OTHER_INFLIGHT = exists().where(_other.run_id == Sampler.run_id, _other.inflight).correlate(Sampler)
FOLLOWED = (
    Sampler.inflight
    & _OTHER_INFLIGHT.where(_other.position < Sampler.position)
    & ~_OTHER_INFLIGHT.where(_other.position > Sampler.position)
)
"""Matches the sampler whose weights a run's earlier in-flight samplers draw from. It must last as long as they do."""
CLOSED = -1.0
"""The `last_used_at` of a sampler that was closed while followed. It counts as long idle, so it expires once it may."""
OPEN = Sampler.last_used_at != CLOSED


def _size(inline: Any, blob: Any) -> ColumnElement[int]:
    return func.coalesce(func.length(inline), select(Blob.size_bytes).where(Blob.key == blob).scalar_subquery(), 0)


OPERATION_BYTES = (
    ROW_BYTES + _size(Operation.request, Operation.request_blob) + _size(Operation.result, Operation.result_blob)
)


class Ages(NamedTuple):
    """How long an operation's result and row are kept, in seconds after the operation ended."""

    result: float
    numbered_row: float
    """For a numbered operation. Even without the row, a retry is not applied: its sequence number is too low."""
    named_row: float | None
    """For a named operation, where only the row prevents a retry from being applied. None keeps the row."""


EARLIEST = Ages(60, 900, None)
"""The ages used when storage is short.

By then a connected client has its result, and a disconnected one has stopped retrying.
"""


def expire_samplers(session: Session, wanted_bytes: int, *runs: ColumnElement[bool]) -> int:
    """Delete unnamed samplers that no client holds, least recently used first. Returns the bytes freed."""
    now = time.time()
    recency = func.row_number().over(partition_by=Sampler.run_id, order_by=Sampler.last_used_at.desc())
    unnamed = select(Sampler.id, recency.label("rank"), Run.released_at).join(Run).where(~SAVED, *runs).subquery()
    spare = select(unnamed.c.id).where(or_(unnamed.c.rank > SPARED_SAMPLERS, unnamed.c.released_at.is_not(None)))
    unused = Sampler.held_until < now, func.coalesce(Sampler.open_until, 0) < now, ~FOLLOWED
    oldest = select(Sampler.id, Sampler.size_bytes).where(Sampler.id.in_(spare), *unused).order_by(Sampler.last_used_at)
    ids, freed = [], 0
    for id_, size in session.execute(oldest.with_for_update(skip_locked=True)).all():
        if freed >= wanted_bytes:
            break
        ids.append(id_)
        freed += size
    for batch in garbage.batches(ids):
        garbage.delete_rows(session, Sampler, Sampler.id.in_(batch))
    return freed


def runs_to_trim(session: Session, ages: Ages, *runs: ColumnElement[bool]) -> list[str]:
    old = or_(_old_result(ages), _old_row(ages) & (Operation.position <= Run.state_position))
    return list(session.scalars(select(Run.id).join(Operation).where(old, *runs).distinct()))


def trim_journal(session: Session, run_id: str, ages: Ages) -> None:
    """Drop old results, and forget old operations that the run's snapshot covers."""
    locking = select(Run.state_position).where(Run.id == run_id).with_for_update(key_share=True, skip_locked=True)
    if (state_position := session.scalar(locking)) is None:
        return
    own, covered = Operation.run_id == run_id, Operation.position <= state_position
    old_result, old_row = _old_result(ages), _old_row(ages)
    size = _size(Operation.result, Operation.result_blob)
    freed = session.scalar(select(func.sum(size)).where(own, covered, old_result)) or 0
    freed += ROW_BYTES * (session.scalar(select(func.count()).where(own, covered, old_row)) or 0)
    garbage.drop(session, session.scalars(select(Operation.result_blob).where(own, old_result)))
    for statement in (
        update(Operation).where(own, old_result).values(result=None, result_blob=None),
        update(Run).where(Run.id == run_id).values(journal_bytes=Run.journal_bytes - int(freed)),
    ):
        session.execute(statement, execution_options={"synchronize_session": False})
    garbage.delete_rows(session, Operation, own, covered, old_row)


def _old_result(ages: Ages) -> ColumnElement[bool]:
    kept = or_(Operation.result.is_not(None), Operation.result_blob.is_not(None))
    return kept & (Operation.finished_at < time.time() - ages.result)


def _old_row(ages: Ages) -> ColumnElement[bool]:
    now = time.time()
    old = (Operation.finished_at < now - ages.numbered_row) & ~Operation.id.contains(":op-")
    return old if ages.named_row is None else old | (Operation.finished_at < now - ages.named_row)
