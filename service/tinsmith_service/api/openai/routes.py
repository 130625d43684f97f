"""The OpenAI-style routes."""

from typing import Annotated

from fastapi import APIRouter, Path, Response

from tinsmith.errors import TinsmithError

from ..rpcs import BULKY_JSON
from ..web import Context, takes
from . import models, shapes
from .answering import OR_EVENTS, ServingRoute, answer
from .bodies import ChatBody, CompletionBody
from .chats import chat_order
from .errors import OpenAIFailure, describe
from .forms import ChatForm, TextForm
from .order import completion_order
from .reply import ChoicesReply
from .responses.body import ResponseBody
from .responses.reply import ModelResponse, ResponseReply
from .starting import start


class _Route(ServingRoute):
    def error_body(self, error: TinsmithError) -> OpenAIFailure:
        return {"error": describe(error)}


router = APIRouter(
    prefix="/v1",
    tags=["OpenAI-style serving"],
    route_class=_Route,
    responses={"default": {"description": "It failed.", "model": OpenAIFailure}},
)


@router.post("/chat/completions", response_model=shapes.ChatCompletion, responses=OR_EVENTS)
@takes(BULKY_JSON)
async def create_chat_completion(context: Context, body: ChatBody) -> Response:
    """Draws the next reply of a conversation from a base model or a checkpoint. Hanging up frees the work."""
    started = await start(context, body, chat_order)
    return await answer(context, started, ChoicesReply(ChatForm(started.order), started.sampler_id))


@router.post("/completions", response_model=shapes.TextCompletion, responses=OR_EVENTS)
@takes(BULKY_JSON)
async def create_completion(context: Context, body: CompletionBody) -> Response:
    """Continues or scores prompts with a base model or a checkpoint. Hanging up frees the work."""
    started = await start(context, body, lambda body, tokenizer, _: completion_order(body, tokenizer))
    return await answer(context, started, ChoicesReply(TextForm(started.order), started.sampler_id))


@router.post("/responses", response_model=ModelResponse, responses=OR_EVENTS)
@takes(BULKY_JSON)
async def create_response(context: Context, body: ResponseBody) -> Response:
    """A chat completion in the form of OpenAI's Responses API. Nothing is stored."""
    started = await start(context, body.as_chat(), chat_order)
    return await answer(context, started, ResponseReply(started.order, body))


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
