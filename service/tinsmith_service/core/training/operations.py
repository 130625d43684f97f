"""Accepting a run's operations into its journal, waiting for their outcomes, and cancelling them."""

import asyncio
import hashlib
import logging
import secrets
import time
from collections.abc import Mapping
from dataclasses import replace

from sqlalchemy import bindparam, select

from tinsmith.errors import (
    BadRequestError,
    RateLimitError,
    RequestCancelledError,
    RequestFailedError,
    TinsmithError,
)
from tinsmith.protocol.wire import unpack_tensor
from tinsmith.v1 import operations_pb2 as ops
from tinsmith.v1 import service_pb2 as pb
from tinsmith_store.blobs import INLINE_BYTES, Payload
from tinsmith_store.database.statement import ByKeys, Direct, Statement
from tinsmith_store.messaging import messages
from tinsmith_store.process import log_lines
from tinsmith_store.process.settings import IdleSettings
from tinsmith_store.runs import journal
from tinsmith_store.runs.journal import Appended, Entry, OperationRow
from tinsmith_store.store import Store
from tinsmith_store.tables import Kind, Model, Run, Status

from ..catalog.models import MODEL_COLUMNS, Models
from ..common import MAX_WAIT_SECONDS, SMALL_BYTES, fingerprint, in_thread_if_large, threaded
from ..deployment import Workers
from ..tenancy import audit
from ..tenancy.access import Caller
from ..tenancy.ownership import Whereabouts, find_overseen_run, no_such_run
from ..tenancy.quotas import QuotaCheck
from ..validation.checks import check_request_id, check_text, in_range
from ..validation.training import complete_operation
from .statuses import Statuses
from .waits import Waits, require_all
from .wakeups import Wakeups

logger = logging.getLogger(__name__)

MAX_BUNDLE = 1000

Refusals = Mapping[int, BadRequestError]
"""Errors that a front end has already found, by the operation's index in the request.

Each error is journalled in place of its operation, so that operation only needs its kind set.
"""

_RUNS = ByKeys(
    select(Run.id, Run.tenant_id, Run.deleted_at, Run.base_model, *MODEL_COLUMNS).outerjoin(
        Model, Model.name == Run.base_model
    )
)
_LAST_SEQUENCE = Statement(
    select(Run.last_sequence)
    .where(Run.id == bindparam("run"), Run.epoch == bindparam("epoch"))
    .with_for_update(key_share=True)
)


class Operations:
    def __init__(self, store: Store, models: Models, workers: Workers, wakeups: Wakeups, idle: IdleSettings) -> None:
        self._db, self._blobs, self._models, self._idle = store.db, store.blobs, models, idle
        self._workers, self._statuses = workers, Statuses(store.blobs, workers)
        self._waits = Waits(store.db, workers, wakeups, self._statuses)

    async def submit(
        self, caller: Caller, request: pb.SubmitOperationsRequest, refusals: Refusals | None = None
    ) -> pb.SubmitOperationsResponse:
        caller.require_member("train")
        in_range("the number of operations", len(request.operations), 1, MAX_BUNDLE)
        if not request.epoch and any(operation.sequence for operation in request.operations):
            raise BadRequestError("sequence numbers count within an epoch; give the one from creating or attaching")
        # A bundle may be taken in part and then be sent again.
        if len(request.operations) > 1 and not all(each.sequence or each.request_id for each in request.operations):
            raise BadRequestError(
                "in a bundle, each operation needs a sequence number or a request_id; "
                "over REST, an Idempotency-Key gives them one"
            )
        return pb.SubmitOperationsResponse(statuses=await self._accept(caller, request, refusals or {}))

    async def submit_next(
        self, caller: Caller, request: pb.SubmitOperationsRequest, refusal: BadRequestError | None = None
    ) -> ops.OperationStatus:
        """Submit one operation for a client that numbers every call and carries on after abandoning one.

        A skipped sequence number may have been part of a batch, so it is journalled as a failed `forward_backward`.
        """
        caller.require_member("train")
        check_text("the run's id", request.run_id)
        return (await self._accept(caller, request, {0: refusal} if refusal else {}, gapless=True))[-1]

    async def _accept(
        self, caller: Caller, request: pb.SubmitOperationsRequest, refusals: Refusals, gapless: bool = False
    ) -> list[ops.OperationStatus]:
        model, size = await self._model(caller, request.run_id), request.ByteSize()
        # Logged only after the lookup has shown that it is a run's id, not arbitrary text.
        log_lines.note(run_id=request.run_id)
        entries = await in_thread_if_large(
            size, lambda: [_entry(caller, each, model, refusals.get(at)) for at, each in enumerate(request.operations)]
        )
        held_back = None
        if any(map(_is_large, entries)):
            entries, held_back = await asyncio.to_thread(self._stow, caller, request, entries)

        def append(direct: Direct) -> Appended | None:
            self._models.require_offered(model.name)  # Its removal may have cancelled the run's work since the lookup.
            quota_check = QuotaCheck(direct, caller, self._idle)
            skipped = _skipped(direct, request, entries[0]) if gapless else []
            return journal.append(
                direct, request.run_id, request.epoch, skipped + entries, quota_check, request.after_position
            )

        if (appended := await self._db.commit(append, small=size <= SMALL_BYTES)) is None:
            raise no_such_run(request.run_id)
        self._workers.tell(model.name, appended.worker_id, messages.Wake(request.run_id))
        for row in appended.operation_rows:
            _log(row)
        if no_room := appended.refusal or held_back:
            raise no_room
        return await self._statuses.of(Whereabouts(model.name, appended.worker_id), appended.operation_rows, whole=True)

    async def wait(self, caller: Caller, request: pb.WaitOperationsRequest) -> pb.WaitOperationsResponse:
        in_range("the number of operation_ids", len(request.operation_ids), 1, MAX_BUNDLE)
        in_range("timeout_seconds", request.timeout_seconds, 0, MAX_WAIT_SECONDS)
        return pb.WaitOperationsResponse(statuses=await self._waits.wait(caller, request))

    async def cancel(self, caller: Caller, request: pb.CancelOperationsRequest) -> pb.CancelOperationsResponse:
        caller.require_member("cancel operations")
        if request.all and request.operation_ids:
            raise BadRequestError("give operation_ids or all, not both")
        if request.stop and not request.all:
            raise BadRequestError("stop needs all")
        in_range("the number of operation_ids", len(request.operation_ids), 0 if request.all else 1, MAX_BUNDLE)
        run, count = await self._cancel(caller, request)
        if count:
            self._workers.tell(run.base_model, run.worker_id, messages.Fenced(run.id, run.fence))
            self._workers.announce(run.id)
        return pb.CancelOperationsResponse(cancelled=count)

    @threaded
    def _cancel(self, caller: Caller, request: pb.CancelOperationsRequest) -> tuple[Run, int]:
        with self._db.write() as session:
            run, ids = find_overseen_run(session, caller, request.run_id, for_update=True), list(request.operation_ids)
            if ids:
                require_all(run.id, ids, journal.operation_rows(session, run.id, ids))
            if count := journal.cancel(session, run, ids or None, RequestCancelledError("it was cancelled")):
                audit.record(session, caller.key_id, run.tenant_id, "run.cancel", run.id, operations=count)
            if request.stop and run.cancelled_at is None:
                run.cancelled_at, run.released_at = time.time(), run.released_at or time.time()
                audit.record(session, caller.key_id, run.tenant_id, "run.stop", run.id)
        return run, count

    async def _model(self, caller: Caller, run_id: str) -> Model:
        row = (await self._db.look_up(_RUNS, [run_id])).get(run_id)
        if row is None or row.tenant_id != caller.tenant_id or row.deleted_at is not None:
            raise no_such_run(run_id)
        return await self._models.joined(row)

    def _stow(
        self, caller: Caller, request: pb.SubmitOperationsRequest, entries: list[Entry]
    ) -> tuple[list[Entry], RateLimitError | None]:
        """Move large requests to blobs.

        A client resends a bundle until its quotas have room, so the bundle is first cut to the operations that are
        likely to be accepted. Returns those, and the error that held back the rest.
        """
        ids = [entry.id(request.run_id, request.epoch) for entry in entries]
        count, held_back = len(entries), None
        with self._db.direct() as direct:
            known = journal.operation_rows(direct, request.run_id, ids)
            quota_check = QuotaCheck(direct, caller, self._idle)
            for index, entry in enumerate(entries):
                try:
                    if ids[index] not in known:
                        entries[index] = journal.metered(entry, quota_check)
                except RateLimitError as error:
                    count, held_back = index, error
                    break
        for index, entry in enumerate(entries[:count]):
            if ids[index] not in known and isinstance(entry.body, Payload) and entry.body.inline:
                entries[index] = replace(entry, body=self._blobs.stow("request", entry.body.inline))
        if held_back and not count:
            raise held_back
        return entries[:count], held_back


def _log(row: OperationRow) -> None:
    level, what = (logging.INFO, "refused") if row.status == Status.REFUSED else (logging.DEBUG, "accepted")
    logger.log(level, "%s was %s", row.kind, what, extra={"fields": {"operation_id": row.id}})


def _skipped(direct: Direct, request: pb.SubmitOperationsRequest, entry: Entry) -> list[Entry]:
    run = _LAST_SEQUENCE.first(direct, run=request.run_id, epoch=request.epoch)
    if run is None or entry.sequence <= run.last_sequence + 1:
        return []
    error = RequestFailedError(
        "the service never accepted this call, which may have been part of a batch, or lost it in a restore"
    )
    return [Entry(entry.sequence - 1, Kind.FORWARD_BACKWARD, "", error, key_id=entry.key_id)]


def _entry(caller: Caller, operation: ops.Operation, model: Model, refusal: BadRequestError | None) -> Entry:
    """Validate an operation and build its journal entry.

    A refusal is journalled like any operation, so that the optimizer step after a refused batch fails.
    """
    name, sha256, kind, tokens = _name(operation), fingerprint(operation), _kind(operation), 0
    body: Payload | TinsmithError
    try:
        if refusal:
            raise refusal
        if operation.HasField("abandon_batch"):
            raise RequestFailedError(f"its client gave it up: {operation.abandon_batch.reason[:1000]}")
        complete_operation(operation, model)
        body = Payload(operation.SerializeToString(), None)
        tokens = sum(len(unpack_tensor(datum.model_input)) for datum in operation.forward_backward.data)
    except (BadRequestError, RequestFailedError) as error:
        body = error
    more_chunks = kind == Kind.FORWARD_BACKWARD and operation.forward_backward.more_chunks
    return Entry(operation.sequence, kind, sha256, body, more_chunks, caller.key_id, tokens, name)


def _name(operation: ops.Operation) -> str:
    in_range("sequence", operation.sequence, 0, 2**62)
    if not operation.request_id:
        return "" if operation.sequence else secrets.token_hex(12)
    if operation.sequence:
        raise BadRequestError("an operation takes a sequence number or a request_id, not both")
    check_request_id(operation.request_id)
    return hashlib.sha256(operation.request_id.encode()).hexdigest()[:24]


def _is_large(entry: Entry) -> bool:
    return isinstance(entry.body, Payload) and len(entry.body.inline or b"") > INLINE_BYTES


def _kind(operation: ops.Operation) -> Kind:
    name = operation.WhichOneof("kind")
    if name == "abandon_batch":
        return Kind.FORWARD_BACKWARD
    return Kind.FORWARD if operation.forward_backward.forward_only else Kind(name or Kind.UNKNOWN)
