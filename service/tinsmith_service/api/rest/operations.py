"""REST routes that submit a run's operations, singly or in bundles, and long-poll for their outcomes."""

import hashlib
from contextlib import suppress
from typing import Any

from fastapi import Response

from tinsmith.errors import BadRequestError
from tinsmith.protocol.ids import run_of
from tinsmith.protocol.wire import show
from tinsmith.v1 import service_pb2 as pb
from tinsmith.v1.operations_pb2 import Operation, OperationStatus

from ...core.errors import PASSING_ERRORS
from ...core.training.operations import MAX_BUNDLE
from ...core.validation.checks import check_request, in_range
from ..rpcs import BULKY_JSON, UNCOUNTED
from ..web import RequestContext
from . import plain, schemas
from .routing import WAIT, Route, failure, idempotency_key, json_object, new_router, respond, wait_seconds
from .text import TextReader, needs_tokenizer

router = new_router()

_KINDS = {
    field.name: message
    for field in Operation.DESCRIPTOR.oneofs_by_name["kind"].fields
    if (message := field.message_type)
}


def _serve(kind: str, path: str, name: str, about: str, **fixed: object) -> None:
    async def handle(context: RequestContext) -> Response:
        seconds, refusal = wait_seconds(context.request), None
        try:  # The body is read here so that even an oversized one is journalled as refused, which fails the next step.
            fields = await json_object(await context.body(BULKY_JSON), refusing=fixed)
        except BadRequestError as error:
            fields, refusal = {}, error
        request = pb.SubmitOperationsRequest(run_id=context.request.path_params["run_id"])
        [status] = await _submit(context, request, [{kind: fields | fixed}], refusal)
        if status.waiting_for and seconds:
            # The operation is accepted, so the client must get its id and not resend it.
            with suppress(*PASSING_ERRORS):
                return await _outcome(context, status.id, seconds)
        return await _reply(status)

    line, body = f"POST /runs/{{run_id}}/{path}", schemas.of_message(_KINDS[kind], without=fixed)
    options: dict[str, Any] = {"takes_key": True, "may_wait": True, "limits": BULKY_JSON, "streamed": True}
    Route(router, line, name, "Training", about, "OperationStatus", body, WAIT, **options)(handle)


for _kind, _message in _KINDS.items():
    _serve(_kind, _kind, _message.name, schemas.comments()[_message.name])
_serve("forward_backward", "forward", "Forward", "Compute a loss and its logprobs, and no gradient.", forward_only=True)


@Route(
    router,
    "POST /runs/{run_id}/operations",
    "SubmitOperations",
    "Training",
    schemas.comments()["SubmitOperations"],
    "SubmitOperationsResponse",
    schemas.of_message(pb.SubmitOperationsRequest.DESCRIPTOR, without=["run_id"]),
    takes_key=True,
    limits=BULKY_JSON,
)
async def submit_bundle(context: RequestContext) -> Response:
    fields = await json_object(await context.request.body(), refusing=["run_id"])
    operations = plain.expect(list, fields.pop("operations", []), "operations")
    in_range("the number of operations", len(operations), 1, MAX_BUNDLE)
    request = plain.Reader().fill(pb.SubmitOperationsRequest(), fields | context.request.path_params)
    return await respond(pb.SubmitOperationsResponse(statuses=await _submit(context, request, operations)))


@Route(
    router,
    "GET /operations/{operation_id}",
    "GetOperation",
    "Training",
    "Return as soon as the operation has ended, or after `wait` seconds, or after 15 if what it waits for has changed.",
    "OperationStatus",
    query=WAIT,
    may_wait=True,
    limits=UNCOUNTED,
)
async def get_operation(context: RequestContext) -> Response:
    return await _outcome(context, context.request.path_params["operation_id"], wait_seconds(context.request))


async def _submit(
    context: RequestContext,
    request: pb.SubmitOperationsRequest,
    values: list[Any],
    refusal: BadRequestError | None = None,
) -> list[OperationStatus]:
    """An operation whose content cannot be read is journalled as refused, like one that the core refuses."""
    check_request(request)
    key, bodies = idempotency_key(context.request), [_begin(request, value) for value in values]
    for index, operation in enumerate(request.operations):
        if key and not (operation.sequence or operation.request_id):
            operation.request_id = f"{hashlib.sha256(key.encode()).hexdigest()}-{index}"
    texts = {index for index, body in enumerate(bodies) if any(map(needs_tokenizer, _datums(body)))}
    refusals, reader = {0: refusal} if refusal else {}, TextReader()
    if texts:
        found = await context.call("GetRun", pb.GetRunRequest(run_id=request.run_id))
        try:
            reader = TextReader(await context.core.texts.tokenizer(found.run.base_model), found.chat_format)
        except BadRequestError as error:
            refusals |= dict.fromkeys(texts, error)

    def read_all() -> None:
        for index, body in enumerate(bodies):
            try:
                if index not in refusals:
                    _read(reader, request.operations[index], body)
            except BadRequestError as error:
                refusals[index] = error

    size = int(context.request.headers.get("content-length", BULKY_JSON.max_bytes))
    await context.core.texts.in_turn(context.caller, BULKY_JSON.max_bytes if texts else size, read_all)
    return list((await context.core.operations.submit(context.caller, request, refusals)).statuses)


def _begin(request: pb.SubmitOperationsRequest, value: object) -> Any:
    """Adds an operation to the request with its sequence number and kind, and returns its unparsed content.

    The journal needs the number and the kind even to record a refusal.
    """
    where = f"operations[{len(request.operations)}]"
    fields = plain.expect(dict, value, where)
    if len(kinds := [name for name in _KINDS if fields.get(name) is not None]) != 1:
        raise BadRequestError(f"{where} has {show(list(fields))}; it needs exactly one of {', '.join(_KINDS)}")
    body = fields[kinds[0]]
    operation = plain.Reader().fill(request.operations.add(), fields | {kinds[0]: {}}, where)
    if kinds == ["forward_backward"] and isinstance(body, dict) and body.get("forward_only") is True:
        operation.forward_backward.forward_only = True
    return body


def _datums(body: object) -> list[Any]:
    return body["data"] if isinstance(body, dict) and isinstance(body.get("data"), list) else []


def _read(reader: TextReader, operation: Operation, body: Any) -> None:
    kind = str(operation.WhichOneof("kind"))
    data = _datums(body) if kind == "forward_backward" else []
    reader.plain.fill(getattr(operation, kind), body | {"data": None} if data else body)
    for index, value in enumerate(data, operation.forward_backward.first_datum):
        try:
            operation.forward_backward.data.extend(reader.datums(value, operation.forward_backward.loss_fn))
        except BadRequestError as error:
            raise BadRequestError(f"datum {index}: {error}") from None


async def _outcome(context: RequestContext, id_: str, seconds: float) -> Response:
    request = pb.WaitOperationsRequest(run_id=run_of(id_), operation_ids=[id_], timeout_seconds=seconds)
    [status] = (await context.wait(context.call("WaitOperations", request))).statuses
    return await _reply(status)


async def _reply(status: OperationStatus) -> Response:
    if status.HasField("error"):
        return failure(status.id, status.error)
    return await respond(status, status=202 if status.waiting_for else 200)
