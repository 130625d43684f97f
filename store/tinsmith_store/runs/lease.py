"""The worker's side of a run's journal: reading it and recording outcomes, under a fencing number.

Every write is idempotent, since a commit whose reply was lost is retried.
"""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import TypeVar

from sqlalchemy import bindparam, delete, exists, func, null, select, update
from sqlalchemy.orm import Session

from tinsmith.errors import ConflictError, NotFoundError, QuotaExceededError, TinsmithError
from tinsmith.protocol.ids import parse_weight_version, weight_version
from tinsmith.protocol.wire import CHECKPOINT_KINDS, SAMPLER_HOLD_SECONDS, CheckpointPath
from tinsmith.v1 import operations_pb2 as pb
from tinsmith.v1.runs_pb2 import CHECKPOINT_KIND_SAMPLER

from ..blobs import INLINE_BYTES, Content, DamagedBlobError, Payload
from ..database import Database
from ..database.dialects import upsert
from ..database.outage import STORAGE_ERRORS, retry_on_outage
from ..database.statement import Direct, Statement
from ..storage import expiry, garbage, quota
from ..storage.expiry import SAVED, SPARED_SAMPLERS
from ..store import Store
from ..tables import Checkpoint, Kind, Metric, Operation, Run, Sampler, Status
from ..workers import roster
from . import rewinds, usage
from .journal import ended_in

logger = logging.getLogger(__name__)

T = TypeVar("T")

RESTOW_SECONDS = 240
"""A result's blob is written again if its commit has waited this long, for example on a full disk.

Housekeeping may delete a blob that no row has referred to for five minutes.
"""

_AFTER = Statement(
    select(*(column for column in Operation.__table__.columns if column.name != "result"))
    .where(Operation.run_id == bindparam("run"), Operation.position > bindparam("after"))
    .order_by(Operation.position)
    .limit(bindparam("count"))
)
_FENCE = Statement(select(Run.fence).where(Run.id == bindparam("run")).with_for_update(key_share=True))
_RECORD = Statement(
    update(Operation)
    .where(Operation.id == bindparam("operation"), Operation.finished_at.is_(None))
    .values(status=Status.DONE, finished_at=bindparam("now"), result=bindparam("inline"), result_blob=bindparam("blob"))
    .values(error_message=null(), compute_seconds=bindparam("seconds"))
    .returning(Operation.id)
)
_PUBLISHED = Statement(
    select(Sampler.id)
    .where(Sampler.run_id == bindparam("run"), Sampler.inflight)
    .order_by(Sampler.position.desc())
    .limit(1)
)
_SAMPLER_BLOB = Statement(select(Sampler.blob).where(Sampler.id == bindparam("version")))
_POINT = Statement(
    lambda dialect: (
        upsert(dialect, Metric)
        .values({column.name: bindparam(column.name) for column in Metric.__table__.c})
        .on_conflict_do_nothing()
    )
)


class LeaseLostError(Exception):
    """The run was deleted, or its fencing number has moved on."""


class RewoundError(LeaseLostError):
    """The database has lost operations or outcomes that this worker's state includes."""


class PlacedElsewhereError(Exception):
    def __init__(self, worker_id: str | None) -> None:
        self.worker_id = worker_id
        """None if no worker can take the run now."""


class RunLease:
    """A worker's hold on a run.

    Taking it raises the run's fencing number, so an earlier holder's writes are refused.
    """

    def __init__(
        self, store: Store, run_id: str, worker_id: str, before_waiting: Callable[[], Awaitable[None]] | None = None
    ) -> None:
        """`before_waiting` is called in an outage, to release anything that would block other runs."""
        self._store, self._before_waiting = store, before_waiting
        replayed = None
        with store.db.write() as session:
            if to_place := session.scalar(select(Run.base_model).where(Run.id == run_id, roster.UNPLACED)):
                roster.lock_placements(session, to_place)
            run = session.get(Run, run_id, with_for_update={"key_share": True})
            if run is None or run.deleted_at is not None:
                raise LeaseLostError(run_id)
            # If the run lost its worker after the `to_place` query, a later sweep places it.
            holder = roster.holder(session, run) or (roster.place(session, run, worker_id) if to_place else None)
            if holder == worker_id:
                run.fence += 1
                replayed = roster.note_arrival(session, run)
        if holder != worker_id:
            raise PlacedElsewhereError(holder)
        if replayed is not None:
            logger.info("restoring the run from its snapshot and %d operations", replayed)
        self.run = run
        """The run's row as it was when the lease was taken."""
        self._history = rewinds.History(run)

    async def retry_on_outage(self, work: Callable[[], T]) -> T:
        """From an event loop, call other methods in a thread until storage answers."""
        return await retry_on_outage(lambda: asyncio.to_thread(work), self.note_outage)

    async def note_outage(self, cause: str) -> None:
        """Tell the client what the run's next operation waits for, unless that is the database itself."""
        if self._before_waiting:
            await self._before_waiting()
        with suppress(*STORAGE_ERRORS):
            await self._store.db.call(self._note_delay, f"the service's storage: {cause}")

    def release(self) -> None:
        """Release the run. It is placed on a worker again when it next has work."""
        self._update_run(worker_id=None, fence=self.run.fence + 1)

    def hand_over(self) -> str | None:
        """Move the run off this draining worker. Returns the run's next worker, if there is one."""
        with self._store.db.write() as session:
            roster.lock_placements(session, self.run.base_model)
            self._check_fence(session)
            run = session.get_one(Run, self.run.id)
            roster.take_away(session, run, roster.DRAINED)
            return roster.place(session, run, asker="")

    def clear_crash_counts(self) -> None:
        self._update_run(deaths=0, replay_attempts=0)

    def current_run(self) -> Run:
        """The run's row with its latest snapshot."""
        with self._store.db.read() as session:
            run = session.get(Run, self.run.id)
        if run is None or run.fence != self.run.fence:
            raise LeaseLostError(self.run.id)
        return run

    def read_after(self, position: int, limit: int) -> list[Operation]:
        """Up to `limit` operations after `position`, without their results."""
        with self._store.db.direct() as direct:
            rows = _AFTER.run(direct, run=self.run.id, after=position, count=limit)
            holds = self._history.holds(direct, position)
        if not holds:
            with self._write() as session:
                self._history.mark_loss(session)
            raise RewoundError(self.run.id)
        if rows:
            self._history.last = rows[-1].id, rows[-1].position
        return [Operation(**row._asdict()) for row in rows]

    def request(self, operation: Operation) -> pb.Operation:
        data = self._store.blobs.fetch(Payload(operation.request, operation.request_blob))
        if data is None:
            raise DamagedBlobError(f"the request of operation {operation.id} is missing")
        return pb.Operation.FromString(data)

    def fail(self, operation: Operation, error: TinsmithError) -> None:
        """Record the failure in the journal, and update `operation` to match."""
        columns = ended_in(Status.FAILED, error) | {"compute_seconds": operation.compute_seconds}
        with self._write() as session:
            session.execute(update(Operation).where(Operation.id == operation.id).values(columns))
        for name, value in columns.items():
            setattr(operation, name, value)

    def give_up(self, error: TinsmithError) -> None:
        """Refuse all pending operations of a run that cannot be restored. The client's next call tries again."""
        pending = Operation.run_id == self.run.id, Operation.status == Status.PENDING
        with self._write() as session:
            session.execute(update(Operation).where(*pending).values(ended_in(Status.REFUSED, error)))
            session.execute(delete(Sampler).where(Sampler.run_id == self.run.id, Sampler.blob.is_(None)))
            run = session.get_one(Run, self.run.id)
            run.worker_id, run.fence, run.replay_attempts = None, run.fence + 1, 0

    async def finish(
        self, operation: Operation, result: pb.OperationResult, step: int = 0, points: Mapping[str, float] | None = None
    ) -> None:
        """Record an operation's result, retrying during an outage. This hot path uses a thread only when it must.

        `points` are added to the run's metrics at `step`.
        """
        rows = [{"run_id": self.run.id, "name": name, "step": step, "value": v} for name, v in (points or {}).items()]
        data = result.SerializeToString()
        payload, stowed_at = Payload(data, None), -math.inf

        def record(direct: Direct) -> None:
            self._check_fence(direct)
            _POINT.run_many(direct, rows)
            if _record(direct, operation, payload) and (count := operation.tokens):
                tokens = usage.Tokens(count) if operation.kind == Kind.FORWARD else usage.Tokens(trained_tokens=count)
                usage.add(direct, usage.Account(self.run.tenant_id, operation.key_id, self.run.base_model), tokens)

        async def attempt() -> None:
            nonlocal payload, stowed_at
            if len(data) > INLINE_BYTES and time.monotonic() - stowed_at > RESTOW_SECONDS:
                payload = await self.retry_on_outage(lambda: self._store.blobs.stow("result", data))
                stowed_at = time.monotonic()
            await self._store.db.commit(record)

        await retry_on_outage(attempt)

    def finish_freeze(self, operation: Operation, size_bytes: int, hold: bool, inflight: bool = False) -> None:
        """Record the operation's result and create its sampler. `store_sampler` stores the weights later."""
        version = weight_version(self.run.id, operation.position)
        with self._write() as session:
            if _record(session, operation, Payload(pb.OperationResult(sampler_id=version).SerializeToString(), None)):
                sampler = Sampler(id=version, run_id=self.run.id, position=operation.position, size_bytes=size_bytes)
                sampler.held_until = time.time() + SAMPLER_HOLD_SECONDS if hold else 0
                sampler.inflight = inflight
                add_sampler(session, self.run.tenant_id, sampler)

    def finish_save(self, operation: Operation, save: pb.SaveCheckpoint, data: Content, least_bytes: int) -> None:
        saving = Saving(self.run.tenant_id, operation, save)
        with self._write() as session:  # Check before writing the blob too, or refused saves could fill the disk.
            if session.get_one(Operation, operation.id).finished_at is not None:
                return
            saving.require_room(session, least_bytes)
        started = time.monotonic()
        blob = self._store.blobs.put("checkpoint", data)
        size, operation.compute_seconds = self._store.blobs.size(blob), time.monotonic() - started
        with self._write() as session:
            if _record(session, operation, Payload(saving.result.SerializeToString(), None)):
                saving.add(session, blob, size)

    def sampler_needs_weights(self, version: str) -> bool:
        with self._store.db.direct() as direct:
            return _SAMPLER_BLOB.run(direct, version=version) == [(None,)]

    def store_sampler(self, version: str, data: Content) -> None:
        blob = self._store.blobs.put("sampler", data)
        with self._write() as session:
            if not session.scalar(update(Sampler).where(Sampler.id == version).values(blob=blob).returning(Sampler.id)):
                garbage.drop(session, [blob])

    def store_snapshot(self, position: int, data: Content) -> None:
        """Store `data` as the run's snapshot at `position`, and drop the requests that the snapshot covers."""
        blob = self._store.blobs.put("snapshot", data)
        size = self._store.blobs.size(blob)
        unstored = exists().where(Sampler.run_id == self.run.id, Sampler.position <= position, Sampler.blob.is_(None))
        with self._write() as session:
            if session.scalar(select(unstored)):
                raise RuntimeError("a snapshot must not pass a sampler that only a replay could rebuild")
            if not self._history.holds(session, position):
                raise RewoundError(self.run.id)
            run = session.get_one(Run, self.run.id)
            passed = Operation.run_id == run.id, Operation.position.between(run.state_position + 1, position)
            superseded = [run.state_blob, *session.scalars(select(Operation.request_blob).where(*passed))]
            session.execute(update(Operation).where(*passed).values(request=None, request_blob=None))
            kept = int(session.scalar(select(func.sum(expiry.OPERATION_BYTES)).where(*passed)) or 0)
            quota.note_growth(session, run.tenant_id, size - run.state_bytes + kept)
            garbage.drop(session, superseded)
            run.journal_bytes += kept
            run.state_blob, run.state_bytes, run.state_position, run.state_weights_only = blob, size, position, False

    def _note_delay(self, reason: str) -> None:
        pending = Operation.run_id == self.run.id, Operation.status == Status.PENDING
        first = select(Operation.id).where(*pending).order_by(Operation.position).limit(1).correlate(None)
        with self._write() as session:
            session.execute(update(Operation).where(Operation.id.in_(first)).values(error_message=reason))

    def _update_run(self, **columns: object) -> None:
        with self._write() as session:
            session.execute(update(Run).where(Run.id == self.run.id).values(columns))

    @contextmanager
    def _write(self) -> Iterator[Session]:
        with self._store.db.write() as session:
            self._check_fence(session)
            yield session

    def _check_fence(self, via: Direct | Session) -> None:
        if _FENCE.run(via, run=self.run.id) != [(self.run.fence,)]:
            raise LeaseLostError(self.run.id)


def _record(via: Direct | Session, operation: Operation, result: Payload) -> bool:
    """Mark the operation as done. Returns False if an earlier attempt has already recorded it."""
    times = {"now": time.time(), "seconds": operation.compute_seconds}
    return bool(_RECORD.run(via, operation=operation.id, **times, **result._asdict()))


class Saving:
    def __init__(self, tenant_id: str, operation: Operation, save: pb.SaveCheckpoint) -> None:
        self._tenant_id, self._operation, self._save = tenant_id, operation, save
        self._path = CheckpointPath(operation.run_id, CHECKPOINT_KINDS[save.kind], save.name)
        version = weight_version(operation.run_id, operation.position) if save.kind == CHECKPOINT_KIND_SAMPLER else ""
        self.result = pb.OperationResult(path=str(self._path), sampler_id=version)

    def require_room(self, session: Session, size: int) -> Checkpoint | None:
        """Check the name and the storage quota. Returns the existing checkpoint of that name, if any."""
        old = session.get(Checkpoint, tuple(self._path), with_for_update=True)
        replaced = old if old and (old.expires_at is None or old.expires_at > time.time()) else None
        if replaced and not self._save.overwrite:
            raise ConflictError(f"{self._path} exists; choose another name, or pass overwrite=True")
        quota.require_room(session, self._tenant_id, size - (replaced.size_bytes if replaced else 0))
        return old

    def add(self, session: Session, blob: str, size: int) -> None:
        if old := self.require_room(session, size):
            garbage.drop(session, [old.blob])
            quota.note_growth(session, self._tenant_id, old.size_bytes)  # A sampler may still use the old blob.
        operation, save, now = self._operation, self._save, time.time()
        checkpoint = Checkpoint(
            **self._path._asdict(),
            tenant_id=self._tenant_id,
            position=operation.position,
            blob=blob,
            size_bytes=size,
            key_id=operation.key_id,
            user_metadata=dict(save.user_metadata),
            created_at=now,
            expires_at=now + save.ttl_seconds if save.HasField("ttl_seconds") else None,
            public=False,
            age_recipients=list(save.age_recipients) or None,
        )
        session.merge(checkpoint)
        # Create the sampler now: by the client's next call, the name may have been overwritten with later weights.
        if version := self.result.sampler_id:
            session.add(
                Sampler(id=version, run_id=operation.run_id, position=operation.position, blob=blob, size_bytes=size)
            )


def add_sampler(session: Session, tenant_id: str, sampler: Sampler) -> None:
    """Add a sampler, expiring others if storage is short. It is refused only if the client holds many samplers."""
    if refusal := quota.make_room(session, tenant_id, sampler.size_bytes):
        held = select(func.count()).where(Sampler.run_id == sampler.run_id, Sampler.held_until > time.time(), ~SAVED)
        if (count := session.scalar(held) or 0) >= SPARED_SAMPLERS:
            message = f"{refusal.message}; or let go of some of the run's {count} samplers"
            raise QuotaExceededError(message, limit=refusal.limit, retry_after=refusal.retry_after)
    session.add(sampler)


def newest_published(db: Database, run_id: str) -> str:
    """The weight version that the run's in-flight samplers draw from."""
    with db.direct() as direct:
        if row := _PUBLISHED.first(direct, run=run_id):
            return str(row.id)
    raise NotFoundError(f"the in-flight samplers of {run_id} were closed, or the run could not be restored")


def sampler_blob(db: Database, version: str) -> str | None:
    """The key of the blob with the sampler's weights, or None if they are not stored yet."""
    with db.read() as session:
        if row := session.get(Sampler, version):
            return row.blob
        # A checkpoint has no sampler until someone opens it.
        run_id, position = parse_weight_version(version)
        if blob := session.scalar(select(Checkpoint.blob).filter_by(run_id=run_id, position=position)):
            return blob
    raise NotFoundError(f"sampler {version} was closed, or its run could not be restored to rebuild it")
