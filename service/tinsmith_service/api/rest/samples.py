"""REST routes for samples. One request starts a sample, and that request or a later poll returns the result."""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from fastapi import Response
from fastapi.responses import JSONResponse
from starlette.requests import ClientDisconnect

from tinsmith.errors import BadRequestError, NotFoundError
from tinsmith.protocol.wire import pack_tensor, unpack_tensor
from tinsmith.v1.sampling_pb2 import SampleRequest, SampleResponse
from tinsmith.v1.text_pb2 import ChatFormat, TokenizeRequest

from ...core.catalog.checkpoints import sampler_for
from ...core.deployment import Polled
from ...core.sampling.outcomes import size_of
from ...core.text import Tokenizer
from ...core.text.chats import as_proto, chat_of
from ..rpcs import BULKY_JSON, UNCOUNTED
from ..web import RequestContext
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
    limits=BULKY_JSON,
)
async def start_sample(context: RequestContext) -> Response:
    seconds, key, body = wait_seconds(context.request), idempotency_key(context.request), await context.request.body()
    fields = await json_object(body, refusing=["request_id"])
    if ((model := fields.pop("model", None)) is None) == (fields.get("sampler_id") is None):
        raise BadRequestError("give sampler_id or model, and not both")
    if model is not None:
        opened = await context.call("OpenSampler", sampler_for(plain.expect(str, model, "model")))
        fields["sampler_id"] = opened.sampler_id
    sampler_id = plain.expect(str, fields["sampler_id"], "sampler_id")
    reader = TextReader(*await _tokenizer(context, sampler_id)) if needs_tokenizer(fields) else TextReader()
    given = {name: value for name in PROMPT if (value := fields.pop(name, None)) is not None}

    def read() -> tuple[SampleRequest, bytes]:
        """Also returns the serialized chat. It is kept with the sample, since a poll needs it to parse the replies."""
        prompt = reader.prompt(given, scored=fields.get("include_score") is True)
        request = reader.plain.fill(SampleRequest(prompt=pack_tensor(prompt.tokens), request_id=key), fields)
        if not request.params.ignore_eos:
            request.params.stop_tokens.extend(prompt.end_tokens)
        return request, prompt.chat.SerializeToString()

    with context.core.sampling.failed.noting_refusal(context.caller, sampler_id):
        request, chat = await context.core.texts.in_turn(context.caller, len(body), read, "messages" in given)
    held = context.core.held_samples
    sample_id = await held.start(context.caller, request, chat)
    try:
        return await _reply(context, sample_id, await context.wait(held.wait(context.caller, sample_id, seconds)))
    except ClientDisconnect:
        if not key:  # Without an idempotency key, nobody can learn the sample's id.
            await held.cancel(context.caller, sample_id)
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
    limits=UNCOUNTED,
)
async def get_sample(context: RequestContext) -> Response:
    sample_id, seconds = context.request.path_params["sample_id"], wait_seconds(context.request)
    outcome = await context.wait(context.core.held_samples.wait(context.caller, sample_id, seconds))
    return await _reply(context, sample_id, outcome)


@Route(
    router,
    "DELETE /samples/{sample_id}",
    "CancelSample",
    "Sampling",
    "Free a sample's work. Unless it had ended, it ends with the code `cancelled`.",
    "SampleStatus",
    limits=UNCOUNTED,
)
async def cancel_sample(context: RequestContext) -> Response:
    await context.core.held_samples.cancel(context.caller, sample_id := context.request.path_params["sample_id"])
    return JSONResponse({"id": sample_id})


async def _tokenizer(context: RequestContext, sampler_id: str) -> tuple[Tokenizer, ChatFormat | None]:
    base_model, remembered = await context.core.samplers.remembered(context.caller, sampler_id)
    return await context.core.texts.tokenizer(base_model), remembered


async def _reply(context: RequestContext, sample_id: str, polled: Polled) -> Response:
    if isinstance(outcome := polled.outcome, str):
        return JSONResponse({"id": sample_id, "waiting_for": outcome}, 202)
    if outcome.HasField("error"):
        return failure(sample_id, outcome.error)
    readings: Iterable[dict[str, Any]] = ()
    with suppress(BadRequestError, NotFoundError):  # The model has no tokenizer, or the sampler has closed since.
        source, chat = (
            await _tokenizer(context, outcome.response.weight_version),
            TokenizeRequest.FromString(polled.note),
        )
        size, read = size_of(outcome.response) + len(polled.note), partial(_read, *source, chat, outcome.response)
        readings = await context.core.texts.in_turn(context.caller, size, read, renders=bool(chat.messages))

    def write(response: SampleResponse) -> dict[str, Any]:
        result = plain.write(response)
        for sequence, reading in zip(result["sequences"], readings, strict=False):
            sequence |= reading
        return {"id": sample_id, "result": result}

    return await respond(outcome.response, write)


def _read(
    tokenizer: Tokenizer, remembered: ChatFormat | None, chat: TokenizeRequest, response: SampleResponse
) -> list[dict[str, Any]]:
    samples = (unpack_tensor(sequence.tokens).tolist() for sequence in response.sequences)
    if not chat.messages:
        return [{"text": tokenizer.decode(tokens, skip_special_tokens=True)} for tokens in samples]
    renderer = tokenizer.renderer_for(chat, remembered)
    reader = renderer.reader(*chat_of(chat))
    return [
        {"text": renderer.text(each, reader), "message": plain.write(as_proto(reader.read(each)))} for each in samples
    ]
