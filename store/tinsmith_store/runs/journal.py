"""The API's side of a run's journal: appending operations in order and exactly once.

Change the journal only inside a write transaction.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

from sqlalchemy import bindparam, delete, exists, insert, select, update
from sqlalchemy.orm import Session

from tinsmith.errors import ConflictError, QuotaExceededError, RateLimitError, RequestFailedError, TinsmithError
from tinsmith.protocol.ids import named_operation_id, operation_id

from ..blobs import Payload
from ..database.statement import ByKeys, Direct, Statement
from ..storage import garbage
from ..tables import Checkpoint, Kind, Metric, Operation, Recovery, Rollout, Run, Sampler, Status

HAS_PENDING = exists().where(Operation.run_id == Run.id, Operation.status == Status.PENDING)
"""For a query of runs: whether one has operations that have not ended."""


@dataclass(frozen=True)
class Entry:
    sequence: int
    kind: Kind
    sha256: str
    """The hash of the request as sent, which tells a retry from a different request with the same id."""
    body: Payload | TinsmithError
    """What to run, or why it was refused."""
    more_chunks: bool = False
    key_id: str = ""
    tokens: int = 0
    name: str = ""
    """Identifies an entry that has no sequence number."""

    def id(self, run_id: str, epoch: int) -> str:
        return named_operation_id(run_id, self.name) if self.name else operation_id(run_id, epoch, self.sequence)


class QuotaCheck(Protocol):
    """A tenant's quotas. Each method raises `QuotaExceededError` if a quota would be exceeded."""

    def open_run(self, run_id: str) -> None: ...

    def take(self, tokens: int) -> None: ...


class OperationRow(NamedTuple):
    """An operation's row without its request."""

    id: str
    run_id: str
    position: int
    kind: str
    sha256: str
    status: str
    error_code: int | None
    error_message: str | None
    quota_limit: int | None
    retry_at: float | None
    result: bytes | None
    result_blob: str | None


class Appended(NamedTuple):
    operation_rows: list[OperationRow]
    """A row for each entry. After a refusal, only the entries that are in the journal have one."""
    refusal: RateLimitError | None
    worker_id: str | None


_HEAD = Statement(
    select(Run.epoch, Run.last_sequence, Run.last_position, Run.batch_open, Run.released_at, Run.worker_id)
    .add_columns(Run.cancelled_at, Run.rewound_at)
    .where(Run.id == bindparam("run"), Run.deleted_at.is_(None))
    .with_for_update(key_share=True)
)
_ADVANCE = Statement(
    update(Run)
    .where(Run.id == bindparam("run"))
    .values({name: bindparam(name) for name in ("last_sequence", "last_position", "batch_open", "last_request_at")})
    .values(released_at=bindparam("released_at"))
)
_EMPTY: dict[str, Any] = dict.fromkeys(Operation.__table__.c.keys())
_INSERT = Statement(insert(Operation).values({name: bindparam(name) for name in _EMPTY}))
_ROWS = ByKeys(select(*(getattr(Operation, name) for name in OperationRow._fields)))


def operation_rows(via: Direct | Session, run_id: str, ids: Sequence[str]) -> dict[str, OperationRow]:
    """The rows, by id, of those `ids` that belong to this run."""
    return {id_: OperationRow(*row) for id_, row in _ROWS.run(via, ids).items() if row.run_id == run_id}


def append(
    direct: Direct, run_id: str, epoch: int, entries: Sequence[Entry], quota_check: QuotaCheck, after_position: int = 0
) -> Appended | None:
    """Append the new entries, stopping at the first that hits a rate limit. Returns None if the run was deleted."""
    if (run := _HEAD.first(direct, run=run_id)) is None:
        return None
    ids = [entry.id(run_id, epoch) for entry in entries]
    # The journal has no number of this epoch above the run's last, so such entries are no repeats.
    all_new = epoch == run.epoch and all(entry.sequence > run.last_sequence for entry in entries)
    known, refusal, released_at = {} if all_new else operation_rows(direct, run_id, ids), None, run.released_at
    sequence, position, batch_open = run.last_sequence, run.last_position, run.batch_open
    for id_, entry in zip(ids, entries, strict=True):
        if id_ in known:
            if known[id_].sha256 != entry.sha256:
                raise ConflictError(f"operation {id_} was sent before with other content")
            continue
        if run.rewound_at is not None or after_position > run.last_position:
            raise ConflictError(
                f"run {run_id} may lack operations that were acknowledged, since the service's database was restored "
                "or failed over; attach to the run to go on from what it has, or start from a checkpoint"
            )
        if run.cancelled_at is not None:
            raise ConflictError(f"run {run_id} was cancelled; attach to it, or start from a checkpoint, to go on")
        if epoch and epoch != run.epoch:
            raise ConflictError(f"another client has attached to run {run_id} (epoch {run.epoch}, yours is {epoch})")
        if entry.name and sequence:  # A named operation could land in the middle of the writer's chunked batch.
            raise ConflictError(f"the writer of run {run_id} numbers its operations; attach to the run to take over")
        if not entry.name and entry.sequence <= sequence:
            raise ConflictError(f"operation {id_} is out of order: the run is at sequence {sequence}")
        try:
            row = _row(run_id, epoch, position + 1, metered(entry, quota_check, run_id if released_at else None))
        except RateLimitError as error:
            refusal = error
            break
        if row["status"] == Status.PENDING:
            released_at = None
        sequence, position, batch_open = entry.sequence, position + 1, entry.more_chunks
        _INSERT.run(direct, **row)
        known[id_] = OperationRow(*(row[name] for name in OperationRow._fields))
    if position > run.last_position:
        head = {"last_sequence": sequence, "last_position": position, "batch_open": batch_open}
        _ADVANCE.run(direct, run=run_id, last_request_at=time.time(), released_at=released_at, **head)
    return Appended([known[id_] for id_ in ids if id_ in known], refusal, run.worker_id)


def cancel(session: Session, run: Run, ids: Sequence[str] | None, error: TinsmithError) -> int:
    """End pending operations, or with no ids all of them. Returns how many.

    The worker may have started on them, so the fencing number is raised, and the worker restores the run without them.
    """
    which = [Operation.run_id == run.id, Operation.status == Status.PENDING]
    if ids is not None:
        which.append(Operation.id.in_(ids))
    ending = update(Operation).where(*which).values(ended_in(Status.REFUSED, error))
    if count := len(session.scalars(ending.returning(Operation.id)).all()):
        run.fence += 1
    return count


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
    run.last_request_at, run.released_at, run.cancelled_at, run.rewound_at = time.time(), None, None, None


def close(session: Session, run: Run) -> None:
    """Drop a run's journal, logs, state and unnamed samplers. Its row stays, since checkpoints refer to it."""
    garbage.drop(session, [run.state_blob])
    run.deleted_at, run.worker_id, run.state_blob, run.fence = time.time(), None, None, run.fence + 1
    run.state_bytes = run.journal_bytes = run.metric_points = run.rollout_bytes = 0
    garbage.delete_rows(session, Operation, Operation.run_id == run.id)
    for table in (Metric, Rollout, Recovery):
        session.execute(delete(table).where(table.run_id == run.id))
    named = select(Checkpoint.position).where(Checkpoint.run_id == run.id)
    garbage.delete_rows(session, Sampler, Sampler.run_id == run.id, Sampler.position.not_in(named))


def ended_in(status: Status, error: TinsmithError) -> dict[str, Any]:
    """The columns of an operation that has ended in an error."""
    now, quota = time.time(), error if isinstance(error, QuotaExceededError) else None
    return {
        "status": status,
        "finished_at": now,
        "error_code": error.code,
        "error_message": error.message.replace("\0", "\\0"),  # PostgreSQL's text cannot hold a NUL.
        "quota_limit": quota.limit if quota else None,
        "retry_at": now + quota.retry_after if quota and quota.retry_after is not None else None,
    }


def metered(entry: Entry, quota_check: QuotaCheck, reopens: str | None = None) -> Entry:
    """Charge the entry to the quotas. A rate limit is raised; any other quota error is journalled as a refusal."""
    try:
        if isinstance(entry.body, Payload):
            if reopens:
                quota_check.open_run(reopens)
            quota_check.take(entry.tokens)
    except RateLimitError:
        raise
    except QuotaExceededError as error:
        return replace(entry, body=error)
    return entry


def _row(run_id: str, epoch: int, position: int, entry: Entry) -> dict[str, Any]:
    row = _EMPTY | {
        "id": entry.id(run_id, epoch),
        "run_id": run_id,
        "position": position,
        "kind": entry.kind,
        "sha256": entry.sha256,
        "attempts": 0,
        "key_id": entry.key_id,
        "tokens": entry.tokens,
        "created_at": time.time(),
    }
    if isinstance(entry.body, TinsmithError):
        return row | ended_in(Status.REFUSED, entry.body)
    return row | {"status": Status.PENDING, "request": entry.body.inline, "request_blob": entry.body.blob}
