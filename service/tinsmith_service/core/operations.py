"""Accepting a run's operations into its journal, and waiting for their outcomes."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from sqlalchemy import select

from tinsmith._wire import show
from tinsmith.errors import BadRequestError, NotFoundError, RequestFailedError, TinsmithError
from tinsmith.v1 import common_pb2
from tinsmith.v1 import operations_pb2 as ops
from tinsmith.v1 import service_pb2 as pb
from tinsmith_store import journal
from tinsmith_store.blobs import DamagedBlobError, Payload
from tinsmith_store.store import Store
from tinsmith_store.tables import Kind, Model, Operation, Run, Status

from .common import fingerprint, threaded
from .models import Models
from .ownership import find_run
from .tenants import Caller
from .validation.checks import in_range
from .validation.training import complete_operation
from .workers import Wakeups, Workers

MAX_BUNDLE = 1000
MAX_WAIT_SECONDS = 60
REPLY_BYTES = 2 << 20
"""A reply takes no more results once it is this large."""


class Operations:
    def __init__(self, store: Store, models: Models, workers: Workers, wakeups: Wakeups) -> None:
        self._store, self._models, self._workers, self._wakeups = store, models, workers, wakeups

    async def submit(self, caller: Caller, request: pb.SubmitOperationsRequest) -> pb.SubmitOperationsResponse:
        run, statuses = await self._append(caller, request)
        self._workers.wake(run.base_model, run.id)
        return pb.SubmitOperationsResponse(statuses=statuses)

    async def wait(self, caller: Caller, request: pb.WaitOperationsRequest) -> pb.WaitOperationsResponse:
        in_range("the number of operation_ids", len(request.operation_ids), 1, MAX_BUNDLE)
        in_range("timeout_seconds", request.timeout_seconds, 0, MAX_WAIT_SECONDS)
        loop = asyncio.get_running_loop()
        deadline = loop.time() + request.timeout_seconds
        with self._wakeups.listen(request.run_id) as progress:
            while True:
                progress.clear()  # Before the read, so that nothing ends unseen between the two.
                statuses = await self._read(caller, request)
                if loop.time() >= deadline or not all(status.waiting_for for status in statuses):
                    return pb.WaitOperationsResponse(statuses=statuses)
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(deadline):
                        await progress.wait()

    @threaded
    def _append(self, caller: Caller, request: pb.SubmitOperationsRequest) -> tuple[Run, list[ops.OperationStatus]]:
        in_range("the number of operations", len(request.operations), 1, MAX_BUNDLE)
        with self._store.db.read() as session:
            model = self._models.require(session, find_run(session, caller, request.run_id).base_model)
        entries = [self._entry(operation, model) for operation in request.operations]
        with self._store.db.write() as session:
            run = find_run(session, caller, request.run_id, for_update=True)
            rows = journal.append(session, run, request.epoch, entries)
        return run, [self._status(run, row, rows) for row in rows]

    def _entry(self, operation: ops.Operation, model: Model) -> journal.Entry:
        """A refusal is journalled like any operation, so that the step after a refused batch fails."""
        in_range("sequence", operation.sequence, 1, 2**62)
        sha256, kind = fingerprint(operation), _kind(operation)
        body: Payload | TinsmithError
        try:
            if operation.HasField("abandon_batch"):
                raise RequestFailedError(f"its client gave it up: {operation.abandon_batch.reason[:1000]}")
            complete_operation(operation, model)
            body = self._store.blobs.stow("request", operation.SerializeToString())
        except (BadRequestError, RequestFailedError) as error:
            body = error
        more_chunks = kind == Kind.FORWARD_BACKWARD and operation.forward_backward.more_chunks
        return journal.Entry(operation.sequence, kind, sha256, body, more_chunks)

    @threaded
    def _read(self, caller: Caller, request: pb.WaitOperationsRequest) -> list[ops.OperationStatus]:
        with self._store.db.read() as session:
            run = find_run(session, caller, request.run_id)
            query = select(Operation).where(Operation.id.in_(request.operation_ids))
            found = {row.id: row for row in session.scalars(query) if row.run_id == run.id}
        if missing := [id_ for id_ in request.operation_ids if id_ not in found]:
            raise NotFoundError(f"run {run.id} has no operation {show(missing[0])}")
        rows = [found[id_] for id_ in request.operation_ids]
        statuses, size = [], 0
        for row in rows:
            statuses.append(self._status(run, row, rows))
            if (size := size + statuses[-1].ByteSize()) > REPLY_BYTES:
                break
        return statuses

    def _status(self, run: Run, row: Operation, others: Sequence[Operation]) -> ops.OperationStatus:
        if row.status == Status.PENDING:
            return ops.OperationStatus(id=row.id, waiting_for=self._waiting_for(run, row, others))
        if row.status != Status.DONE:
            code = common_pb2.ErrorCode.ValueType(row.error_code or 0)
            return ops.OperationStatus(id=row.id, error=common_pb2.Error(code=code, message=row.error_message or ""))
        try:
            if (result := self._store.blobs.fetch(Payload(row.result, row.result_blob))) is None:
                raise NotFoundError(f"operation {row.id} succeeded, but its result is no longer kept")
        except (NotFoundError, DamagedBlobError) as lost:
            return ops.OperationStatus(id=row.id, error=lost.to_proto())
        return ops.OperationStatus(id=row.id, result=ops.OperationResult.FromString(result))

    def _waiting_for(self, run: Run, row: Operation, others: Sequence[Operation]) -> str:
        if obstacle := self._workers.obstacle(run.base_model):
            return obstacle
        first = next(other for other in others if other.status == Status.PENDING)
        if first.position < row.position:
            return f"{first.kind} {first.id}, which comes before it in the run"
        return f"the worker for {run.base_model} to compute it"


def _kind(operation: ops.Operation) -> Kind:
    name = operation.WhichOneof("kind")
    if name == "abandon_batch":
        return Kind.FORWARD_BACKWARD
    return Kind.FORWARD if operation.forward_backward.forward_only else Kind(name or Kind.UNKNOWN)
