"""Accepting a run's operations into its journal, and waiting for their outcomes."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from tinsmith._wire import show
from tinsmith.errors import BadRequestError, NotFoundError, RequestFailedError, TinsmithError
from tinsmith.v1 import common_pb2
from tinsmith.v1 import operations_pb2 as ops
from tinsmith.v1 import service_pb2 as pb
from tinsmith_store import journal
from tinsmith_store.blobs import INLINE_BYTES, DamagedBlobError, Payload
from tinsmith_store.journal import Standing
from tinsmith_store.store import Store
from tinsmith_store.tables import Kind, Model, Status

from .common import SMALL_BYTES, fingerprint, sized
from .models import Models
from .ownership import find_base_model, no_such_run
from .tenants import Caller
from .validation.checks import in_range
from .validation.training import complete_operation
from .workers import Wakeups, Workers

MAX_BUNDLE = 1000
BRIEF_OPERATIONS = 16
MAX_WAIT_SECONDS = 60
REPLY_BYTES = 2 << 20
"""A reply takes no more results once it is this large."""


class Operations:
    def __init__(self, store: Store, models: Models, workers: Workers, wakeups: Wakeups) -> None:
        self._store, self._models, self._workers, self._wakeups = store, models, workers, wakeups

    async def submit(self, caller: Caller, request: pb.SubmitOperationsRequest) -> pb.SubmitOperationsResponse:
        in_range("the number of operations", len(request.operations), 1, MAX_BUNDLE)
        model = await self._store.db.brief(self._model, caller, request.run_id)
        size = request.ByteSize()
        entries = await sized(size, lambda: [self._entry(operation, model) for operation in request.operations])
        append = partial(journal.append, run_id=request.run_id, epoch=request.epoch, entries=entries)
        rows = await self._store.db.commit(append, small=size <= SMALL_BYTES)
        if rows is None:
            raise no_such_run(request.run_id)
        self._workers.wake(model.name, request.run_id)
        statuses = await sized(_result_bytes(rows), lambda: [self._status(model.name, row, rows) for row in rows])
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

    def _model(self, caller: Caller, run_id: str) -> Model:
        with self._store.db.direct() as direct:
            return self._models.require(direct, find_base_model(direct, caller, run_id))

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

    async def _read(self, caller: Caller, request: pb.WaitOperationsRequest) -> list[ops.OperationStatus]:
        read = self._store.db.brief if len(request.operation_ids) <= BRIEF_OPERATIONS else asyncio.to_thread
        model, rows = await read(self._rows, caller, request)
        return await sized(_result_bytes(rows), lambda: self._statuses(model, rows))

    def _rows(self, caller: Caller, request: pb.WaitOperationsRequest) -> tuple[str, list[Standing]]:
        with self._store.db.direct() as direct:
            # In this order, so that a run deleted in between is reported as deleted.
            found = journal.standings(direct, request.run_id, request.operation_ids)
            model = find_base_model(direct, caller, request.run_id)
        if missing := [id_ for id_ in request.operation_ids if id_ not in found]:
            raise NotFoundError(f"run {request.run_id} has no operation {show(missing[0])}")
        return model, [found[id_] for id_ in request.operation_ids]

    def _statuses(self, model: str, rows: Sequence[Standing]) -> list[ops.OperationStatus]:
        statuses, size = [], 0
        for row in rows:
            statuses.append(self._status(model, row, rows))
            if (size := size + statuses[-1].ByteSize()) > REPLY_BYTES:
                break
        return statuses

    def _status(self, model: str, row: Standing, others: Sequence[Standing]) -> ops.OperationStatus:
        if row.status == Status.PENDING:
            return ops.OperationStatus(id=row.id, waiting_for=self._waiting_for(model, row, others))
        if row.status != Status.DONE:
            code = common_pb2.ErrorCode.ValueType(row.error_code or 0)
            return ops.OperationStatus(id=row.id, error=common_pb2.Error(code=code, message=row.error_message or ""))
        try:
            if (result := self._store.blobs.fetch(Payload(row.result, row.result_blob))) is None:
                raise NotFoundError(f"operation {row.id} succeeded, but its result is no longer kept")
        except (NotFoundError, DamagedBlobError) as lost:
            return ops.OperationStatus(id=row.id, error=lost.to_proto())
        return ops.OperationStatus(id=row.id, result=ops.OperationResult.FromString(result))

    def _waiting_for(self, model: str, row: Standing, others: Sequence[Standing]) -> str:
        if obstacle := self._workers.obstacle(model):
            return obstacle
        first = next(other for other in others if other.status == Status.PENDING)
        if first.position < row.position:
            return f"{first.kind} {first.id}, which comes before it in the run"
        return f"the worker for {model} to compute it"


def _result_bytes(rows: Sequence[Standing]) -> int:
    """At least."""
    return sum(INLINE_BYTES if row.result_blob else len(row.result or b"") for row in rows)


def _kind(operation: ops.Operation) -> Kind:
    name = operation.WhichOneof("kind")
    if name == "abandon_batch":
        return Kind.FORWARD_BACKWARD
    return Kind.FORWARD if operation.forward_backward.forward_only else Kind(name or Kind.UNKNOWN)
