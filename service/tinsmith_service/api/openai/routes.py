"""The OpenAI-style routes, and the steps that take a completion from request body to reply."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Path, Response

from tinsmith.errors import APIConnectionError, RateLimitError, TinsmithError
from tinsmith.v1.sampling_pb2 import SampleRequest, SampleResponse
from tinsmith.v1.text_pb2 import ChatFormat

from ...core.common import in_thread_if_large
from ...core.sampling.outcomes import response_of, size_of
from ...core.sampling.requests import StartedSample
from ...core.text import Tokenizer
from ..rpcs import BULKY_JSON
from ..web import Context, KeyedRoute, RequestContext, takes
from . import models, shapes
from .bodies import ChatBody, CompletionBody
from .events import EventStream
from .forms import ChatForm, Form, TextForm
from .order import Order, chat_order, completion_order
from .reply import Reply
from .starting import B, start

_OR_EVENTS: dict[int | str, dict[str, Any]] = {
    200: {
        "description": "The reply; with `stream`, its chunks as server-sent events, and then `[DONE]`.",
        "content": {EventStream.media_type: {}},
    }
}


class _Route(KeyedRoute):
    def error_response(self, error: TinsmithError) -> Response:
        response = super().error_response(error)
        if not isinstance(error, RateLimitError | APIConnectionError):  # OpenAI's clients repeat every 429 and 5xx.
            response.headers["x-should-retry"] = "false"
        return response


router = APIRouter(prefix="/v1", tags=["OpenAI-style serving"], route_class=_Route)


@router.post("/chat/completions", response_model=shapes.ChatCompletion, responses=_OR_EVENTS)
@takes(BULKY_JSON)
async def create_chat_completion(context: Context, body: ChatBody) -> Response:
    """Draws the next reply of a conversation from a base model or a checkpoint. Hanging up frees the work."""
    return await _complete(context, body, chat_order, ChatForm)


@router.post("/completions", response_model=shapes.TextCompletion, responses=_OR_EVENTS)
@takes(BULKY_JSON)
async def create_completion(context: Context, body: CompletionBody) -> Response:
    """Continues or scores prompts with a base model or a checkpoint. Hanging up frees the work."""
    return await _complete(context, body, lambda body, tokenizer, _: completion_order(body, tokenizer), TextForm)


@router.get("/models")
async def list_served_models(context: Context) -> shapes.ServedModels:
    """The base models, and then the tenant's sampler checkpoints, newest first."""
    return {"object": "list", "data": await models.list_served(context)}


@router.get("/models/{model:path}")
async def get_served_model(
    context: Context, model: Annotated[str, Path(description="A base model's name or a checkpoint's path.")]
) -> shapes.ServedModel:
    """One base model, one of the tenant's checkpoints, or a public checkpoint."""
    return await models.find_served(context, model)


async def _complete(
    context: RequestContext, body: B, read: Callable[[B, Tokenizer, ChatFormat], Order], form: type[Form]
) -> Response:
    started = await start(context, body, read)
    reply = Reply(form(started.order), started.sampler_id)
    if body.stream:
        return EventStream(reply, started.feeds, partial(context.core.sampling.waiting_for, started.samples[0]))
    try:
        responses = await context.wait(_responses(started.samples))
    finally:
        for sample in started.samples:
            sample.outcome.cancel()
    size = sum(map(size_of, responses)) + started.order.n * sum(map(SampleRequest.ByteSize, started.requests))
    return Response(await in_thread_if_large(size, partial(reply.whole, responses)), media_type="application/json")


async def _responses(started: Sequence[StartedSample]) -> list[SampleResponse]:
    return [response_of(await sample.outcome) for sample in started]
