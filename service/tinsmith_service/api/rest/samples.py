"""Samples: started by one request, and collected by that or by later polls."""

from contextlib import suppress
from typing import Any

from fastapi import Response
from fastapi.responses import JSONResponse
from starlette.requests import ClientDisconnect

from tinsmith._wire import pack_tensor
from tinsmith.errors import BadRequestError, NotFoundError
from tinsmith.v1.sampling_pb2 import SampleOutcome, SampleRequest, SampleResponse

from ...core.checkpoints import sampler_for
from ...core.text import Tokenizer
from ..gate import BULKY_JSON, UNCOUNTED
from ..web import Visit
from . import plain, schemas
from .routing import WAIT, Route, failure, idempotency_key, json_object, new_router, respond, wait_seconds
from .text import PROMPT, TextReader, needs_tokenizer

router = new_router()

_MODEL = {"type": "string", "description": "A base model's name or a checkpoint's path, in place of `sampler_id`."}


@Route(
    router,
    "POST /samples",
    "Sample",
    "Sampling",
    "Sample one prompt. To have many at once, send each with `wait=0` and then poll.",
    "SampleStatus",
    schemas.of_message(SampleRequest.DESCRIPTOR, without=["request_id"], more=PROMPT | {"model": _MODEL}),
    WAIT,
    takes_key=True,
    may_wait=True,
    terms=BULKY_JSON,
)
async def start_sample(visit: Visit) -> Response:
    seconds, key, body = wait_seconds(visit.request), idempotency_key(visit.request), await visit.request.body()
    fields = await json_object(body, refusing=["request_id"])
    if ((model := fields.pop("model", None)) is None) == (fields.get("sampler_id") is None):
        raise BadRequestError("give sampler_id or model, and not both")
    if model is not None:
        opened = await visit.call("OpenSampler", sampler_for(plain.expect(str, model, "model")))
        fields["sampler_id"] = opened.sampler_id
    sampler_id = plain.expect(str, fields["sampler_id"], "sampler_id")
    reader = TextReader(await _tokenizer(visit, sampler_id) if needs_tokenizer(fields) else None)

    def read() -> SampleRequest:
        prompt = reader.prompt(
            fields.pop("prompt", None), fields.pop("messages", None), fields.get("include_score") is True
        )
        return reader.plain.fill(SampleRequest(prompt=pack_tensor(prompt), request_id=key), fields)

    held = visit.core.held_samples
    sample_id = await held.start(visit.caller, await visit.core.texts.in_turn(visit.caller, len(body), read))
    try:
        return await _reply(visit, sample_id, await visit.wait(held.wait(visit.caller, sample_id, seconds)))
    except ClientDisconnect:
        if not key:  # Then nobody can learn its id.
            await held.cancel(visit.caller, sample_id)
        raise


@Route(
    router,
    "GET /samples/{sample_id}",
    "GetSample",
    "Sampling",
    "Return as soon as the sample has ended, or after `wait` seconds. After a 410, send its request again.",
    "SampleStatus",
    query=WAIT,
    may_wait=True,
    terms=UNCOUNTED,
)
async def get_sample(visit: Visit) -> Response:
    sample_id, seconds = visit.request.path_params["sample_id"], wait_seconds(visit.request)
    outcome = await visit.wait(visit.core.held_samples.wait(visit.caller, sample_id, seconds))
    return await _reply(visit, sample_id, outcome)


@Route(
    router,
    "DELETE /samples/{sample_id}",
    "CancelSample",
    "Sampling",
    "Free a sample's work. Unless it had ended, it ends with the code `cancelled`.",
    "SampleStatus",
    terms=UNCOUNTED,
)
async def cancel_sample(visit: Visit) -> Response:
    await visit.core.held_samples.cancel(visit.caller, sample_id := visit.request.path_params["sample_id"])
    return JSONResponse({"id": sample_id})


async def _tokenizer(visit: Visit, sampler_id: str) -> Tokenizer:
    return await visit.core.texts.tokenizer(await visit.core.samplers.base_model(visit.caller, sampler_id))


async def _reply(visit: Visit, sample_id: str, outcome: SampleOutcome | str) -> Response:
    if isinstance(outcome, str):
        return JSONResponse({"id": sample_id, "waiting_for": outcome}, 202)
    if outcome.HasField("error"):
        return failure(sample_id, outcome.error)
    tokenizer = None
    with suppress(BadRequestError, NotFoundError):  # The model has none, or the sampler has closed since.
        tokenizer = await _tokenizer(visit, outcome.response.weight_version)

    def write(response: SampleResponse) -> dict[str, Any]:
        result = plain.write(response)
        if tokenizer:
            for sequence in result["sequences"]:
                sequence["text"] = tokenizer.decode(sequence["tokens"], skip_special_tokens=True)
        return {"id": sample_id, "result": result}

    return await respond(outcome.response, write)
