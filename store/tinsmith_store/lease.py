"""The worker's side of a run's journal: reading it and recording outcomes, under a fencing number."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy import bindparam, exists, select, union, update
from sqlalchemy.orm import Session

from tinsmith._wire import CHECKPOINT_KINDS, CheckpointPath
from tinsmith.errors import ConflictError, TinsmithError
from tinsmith.v1 import operations_pb2 as pb
from tinsmith.v1.runs_pb2 import CHECKPOINT_KIND_SAMPLER

from .blobs import INLINE_BYTES, Content, DamagedBlobError, Payload
from .journal import end_in_error
from .statement import Direct, Statement
from .store import Store
from .tables import Checkpoint, Operation, Run, Sampler, Status, weight_version

_AFTER = Statement(
    select(*(column for column in Operation.__table__.columns if column.name != "result"))
    .where(Operation.run_id == bindparam("run"), Operation.position > bindparam("after"))
    .order_by(Operation.position)
    .limit(bindparam("count"))
)
_FENCE = Statement(select(Run.fence).where(Run.id == bindparam("run")).with_for_update())
_RECORD = Statement(
    update(Operation)
    .where(Operation.id == bindparam("operation"))
    .values(status=Status.DONE, finished_at=bindparam("now"), result=bindparam("inline"), result_blob=bindparam("blob"))
)


class LeaseLostError(Exception):
    """The run was deleted, or another holder has taken it."""


def runs_with_work(store: Store, base_model: str) -> list[str]:
    """Runs with a pending operation, or with a sampler whose weights are not stored yet."""
    needy = union(
        select(Operation.run_id).where(Operation.status == Status.PENDING),
        select(Sampler.run_id).where(Sampler.blob.is_(None)),
    )
    with store.db.read() as session:
        return list(session.scalars(select(Run.id).where(Run.base_model == base_model, Run.id.in_(needy))))


class Lease:
    """Taking a run raises its fencing number, so whatever an earlier holder still writes is refused."""

    def __init__(self, store: Store, run_id: str) -> None:
        self._store = store
        with store.db.write() as session:
            run = session.get(Run, run_id, with_for_update=True)
            if run is None or run.deleted_at is not None:
                raise LeaseLostError(run_id)
            run.fence += 1
        self.run = run
        """As it was when taken."""

    def current_run(self) -> Run:
        """The run's row with its latest snapshot."""
        with self._store.db.read() as session:
            run = session.get_one(Run, self.run.id)
        if run.fence != self.run.fence:
            raise LeaseLostError(run.id)
        return run

    def read_after(self, position: int, limit: int) -> list[Operation]:
        """Without their results."""
        with self._store.db.direct() as direct:
            rows = _AFTER.run(direct, run=self.run.id, after=position, count=limit)
        return [Operation(**row._asdict()) for row in rows]

    def request(self, operation: Operation) -> pb.Operation:
        data = self._store.blobs.fetch(Payload(operation.request, operation.request_blob))
        if data is None:
            raise DamagedBlobError(f"the request of operation {operation.id} is missing")
        return pb.Operation.FromString(data)

    def set_attempts(self, operation: Operation, attempts: int) -> None:
        with self._write() as session:
            session.get_one(Operation, operation.id).attempts = attempts

    def fail(self, operation: Operation, error: TinsmithError) -> None:
        """Record the failure, and show it in `operation`."""
        with self._write() as session:
            end_in_error(session.get_one(Operation, operation.id), Status.FAILED, error)
        end_in_error(operation, Status.FAILED, error)

    def fail_pending(self, error: TinsmithError) -> None:
        pending = select(Operation).where(Operation.run_id == self.run.id, Operation.status == Status.PENDING)
        with self._write() as session:
            for operation in session.scalars(pending):
                end_in_error(operation, Status.FAILED, error)

    async def finish(self, operation: Operation, result: pb.OperationResult) -> None:
        """This is on the hot path, so unlike the other methods it chooses for itself when to use a thread."""
        data, stow = result.SerializeToString(), self._store.blobs.stow
        payload = stow("result", data) if len(data) <= INLINE_BYTES else await asyncio.to_thread(stow, "result", data)

        def record(direct: Direct) -> None:
            self._check_fence(direct)
            _RECORD.run(direct, operation=operation.id, now=time.time(), **payload._asdict())

        await self._store.db.commit(record)

    def finish_freeze(self, operation: Operation) -> None:
        """The sampler exists from now on. Its weights are stored later, by `store_sampler`."""
        version = weight_version(self.run.id, operation.position)
        with self._finishing(operation, pb.OperationResult(sampler_id=version)) as session:
            session.add(Sampler(id=version, run_id=self.run.id, position=operation.position))

    def finish_save(self, operation: Operation, save: pb.SaveCheckpoint, data: Content) -> None:
        path = CheckpointPath(self.run.id, CHECKPOINT_KINDS[save.kind], save.name)
        blob, now = self._store.blobs.put("checkpoint", data), time.time()
        size = self._store.blobs.size(blob)
        for_sampling = save.kind == CHECKPOINT_KIND_SAMPLER
        version = weight_version(self.run.id, operation.position) if for_sampling else ""
        with self._finishing(operation, pb.OperationResult(path=str(path), sampler_id=version)) as session:
            old = session.get(Checkpoint, tuple(path))
            if old and not save.overwrite and (old.expires_at is None or old.expires_at > now):
                raise ConflictError(f"{path} exists; choose another name, or pass overwrite=True")
            checkpoint = Checkpoint(
                **path._asdict(),
                position=operation.position,
                blob=blob,
                size_bytes=size,
                user_metadata=dict(save.user_metadata),
                created_at=now,
                expires_at=now + save.ttl_seconds if save.HasField("ttl_seconds") else None,
            )
            session.merge(checkpoint)
            if for_sampling:  # Opened here, since by the client's next call the name may mean later weights.
                session.add(Sampler(id=version, run_id=self.run.id, position=operation.position, blob=blob))

    def sampler_needs_weights(self, version: str) -> bool:
        with self._store.db.read() as session:
            return bool(session.scalar(select(exists().where(Sampler.id == version, Sampler.blob.is_(None)))))

    def store_sampler(self, version: str, data: Content) -> None:
        blob = self._store.blobs.put("sampler", data)
        with self._write() as session:
            session.execute(update(Sampler).where(Sampler.id == version).values(blob=blob))

    def store_snapshot(self, position: int, data: Content) -> None:
        """Make this the run's state, and drop the requests that led to it."""
        blob = self._store.blobs.put("snapshot", data)
        unstored = exists().where(Sampler.run_id == self.run.id, Sampler.position <= position, Sampler.blob.is_(None))
        with self._write() as session:
            if session.scalar(select(unstored)):
                raise RuntimeError("a snapshot must not pass a sampler that only a replay could rebuild")
            run = session.get_one(Run, self.run.id)
            passed = Operation.run_id == run.id, Operation.position.between(run.state_position + 1, position)
            session.execute(update(Operation).where(*passed).values(request=None, request_blob=None))
            run.state_blob, run.state_position, run.state_weights_only = blob, position, False

    @contextmanager
    def _finishing(self, operation: Operation, result: pb.OperationResult) -> Iterator[Session]:
        payload = self._store.blobs.stow("result", result.SerializeToString())
        with self._write() as session:
            yield session
            _RECORD.run(session, operation=operation.id, now=time.time(), **payload._asdict())

    @contextmanager
    def _write(self) -> Iterator[Session]:
        with self._store.db.write() as session:
            self._check_fence(session)
            yield session

    def _check_fence(self, via: Direct | Session) -> None:
        if _FENCE.run(via, run=self.run.id) != [(self.run.fence,)]:
            raise LeaseLostError(self.run.id)
