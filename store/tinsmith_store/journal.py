"""The writer's side of a run's journal: appending, in order and once. Call inside a write transaction."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from tinsmith.errors import ConflictError, RequestFailedError, TinsmithError

from .blobs import Payload
from .tables import Checkpoint, Kind, Operation, Run, Sampler, Status, operation_id


@dataclass(frozen=True)
class Entry:
    sequence: int
    kind: Kind
    sha256: str
    """Of the request as it was sent, to tell a retry from another use of its key."""
    body: Payload | TinsmithError
    """What to run, or why it was refused."""
    more_chunks: bool = False


def append(session: Session, run: Run, epoch: int, entries: Sequence[Entry]) -> list[Operation]:
    """Add the entries that are new, and return the rows of all."""
    ids = [operation_id(run.id, epoch, entry.sequence) for entry in entries]
    rows = {row.id: row for row in session.scalars(select(Operation).where(Operation.id.in_(ids)))}
    for id_, entry in zip(ids, entries, strict=True):
        if id_ in rows:
            if rows[id_].sha256 != entry.sha256:
                raise ConflictError(f"operation {id_} was sent before with other content")
        elif epoch != run.epoch:
            raise ConflictError(f"another client has attached to run {run.id} (epoch {run.epoch}, yours is {epoch})")
        elif entry.sequence <= run.last_sequence:
            raise ConflictError(f"operation {id_} is out of order: the run is at sequence {run.last_sequence}")
        else:
            rows[id_] = _add(session, run, entry)
    run.last_request_at = time.time()
    return [rows[id_] for id_ in ids]


def attach(session: Session, run: Run, writer_id: str) -> None:
    """Start a new epoch, unless this writer has just done so."""
    if writer_id == run.writer_id:
        return
    if run.batch_open:
        error = RequestFailedError("its client went away after sending only part of the batch")
        _add(session, run, Entry(run.last_sequence + 1, Kind.FORWARD_BACKWARD, "", error))
    run.epoch, run.writer_id, run.last_sequence = run.epoch + 1, writer_id, 0
    run.last_request_at = time.time()


def close(session: Session, run: Run) -> None:
    """Drop a run's journal, state and unnamed samplers. Its row stays, since checkpoints refer to it."""
    run.deleted_at, run.state_blob = time.time(), None
    run.fence += 1
    session.execute(delete(Operation).where(Operation.run_id == run.id))
    named = select(Checkpoint.position).where(Checkpoint.run_id == run.id)
    session.execute(delete(Sampler).where(Sampler.run_id == run.id, Sampler.position.not_in(named)))


def end_in_error(operation: Operation, status: Status, error: TinsmithError) -> None:
    operation.status, operation.finished_at = status, time.time()
    operation.error_code, operation.error_message = error.code, error.message


def _add(session: Session, run: Run, entry: Entry) -> Operation:
    run.last_sequence, run.last_position, run.batch_open = entry.sequence, run.last_position + 1, entry.more_chunks
    operation = Operation(
        id=operation_id(run.id, run.epoch, entry.sequence),
        run_id=run.id,
        position=run.last_position,
        kind=entry.kind,
        sha256=entry.sha256,
        status=Status.PENDING,
    )
    if isinstance(entry.body, TinsmithError):
        end_in_error(operation, Status.REFUSED, entry.body)
    else:
        operation.request, operation.request_blob = entry.body
    session.add(operation)
    return operation
