"""The writer's side of a run's journal: appending, in order and once. Change it only inside a write transaction."""

import functools
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import bindparam, delete, insert, select, update
from sqlalchemy.orm import Session

from tinsmith.errors import ConflictError, RequestFailedError, TinsmithError

from .blobs import Payload
from .statement import Direct, Statement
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


class Standing(NamedTuple):
    """An operation's row without its request."""

    id: str
    run_id: str
    position: int
    kind: str
    sha256: str
    status: str
    error_code: int | None
    error_message: str | None
    result: bytes | None
    result_blob: str | None


_HEAD = Statement(
    select(Run.epoch, Run.last_sequence, Run.last_position, Run.batch_open)
    .where(Run.id == bindparam("run"), Run.deleted_at.is_(None))
    .with_for_update()
)
_ADVANCE = Statement(
    update(Run)
    .where(Run.id == bindparam("run"))
    .values({name: bindparam(name) for name in ("last_sequence", "last_position", "batch_open", "last_request_at")})
)
_INSERT = Statement(insert(Operation).values({column.name: bindparam(column.name) for column in Operation.__table__.c}))


@functools.cache
def _by_ids(count: int) -> Statement:
    columns = (getattr(Operation, name) for name in Standing._fields)
    return Statement(select(*columns).where(Operation.id.in_([bindparam(f"id{n}") for n in range(count)])))


def standings(direct: Direct, run_id: str, ids: Sequence[str]) -> dict[str, Standing]:
    """Those of the operations that the run has."""
    count = 1 << (len(ids) - 1).bit_length()  # Padded, so that a few statements serve all lengths.
    rows = _by_ids(count).run(direct, **{f"id{n}": ids[n % len(ids)] for n in range(count)})
    return {row.id: Standing(*row) for row in rows if row.run_id == run_id}


def append(direct: Direct, run_id: str, epoch: int, entries: Sequence[Entry]) -> list[Standing] | None:
    """Add the entries that are new, and return the standing of all. None if the run was deleted."""
    if (run := _HEAD.first(direct, run=run_id)) is None:
        return None
    ids = [operation_id(run_id, epoch, entry.sequence) for entry in entries]
    known = standings(direct, run_id, ids)
    sequence, position, batch_open = run.last_sequence, run.last_position, run.batch_open
    for id_, entry in zip(ids, entries, strict=True):
        if id_ in known:
            if known[id_].sha256 != entry.sha256:
                raise ConflictError(f"operation {id_} was sent before with other content")
        elif epoch != run.epoch:
            raise ConflictError(f"another client has attached to run {run_id} (epoch {run.epoch}, yours is {epoch})")
        elif entry.sequence <= sequence:
            raise ConflictError(f"operation {id_} is out of order: the run is at sequence {sequence}")
        else:
            sequence, position, batch_open = entry.sequence, position + 1, entry.more_chunks
            row = _row(run_id, epoch, position, entry)
            _INSERT.run(direct, **row)
            known[id_] = Standing(*(row[name] for name in Standing._fields))
    head = {"last_sequence": sequence, "last_position": position, "batch_open": batch_open}
    _ADVANCE.run(direct, run=run_id, last_request_at=time.time(), **head)
    return [known[id_] for id_ in ids]


def attach(session: Session, run: Run, writer_id: str) -> None:
    """Start a new epoch, unless this writer has just done so."""
    if writer_id == run.writer_id:
        return
    if run.batch_open:
        error = RequestFailedError("its client went away after sending only part of the batch")
        run.last_position, run.batch_open = run.last_position + 1, False
        entry = Entry(run.last_sequence + 1, Kind.FORWARD_BACKWARD, "", error)
        session.add(Operation(**_row(run.id, run.epoch, run.last_position, entry)))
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


def _row(run_id: str, epoch: int, position: int, entry: Entry) -> dict[str, Any]:
    error = entry.body if isinstance(entry.body, TinsmithError) else None
    payload = entry.body if isinstance(entry.body, Payload) else Payload(None, None)
    return {
        "id": operation_id(run_id, epoch, entry.sequence),
        "run_id": run_id,
        "position": position,
        "kind": entry.kind,
        "sha256": entry.sha256,
        "status": Status.REFUSED if error else Status.PENDING,
        "attempts": 0,
        "result": None,
        "result_blob": None,
        "created_at": time.time(),
        "request": payload.inline,
        "request_blob": payload.blob,
        "error_code": error.code if error else None,
        "error_message": error.message if error else None,
        "finished_at": time.time() if error else None,
    }
