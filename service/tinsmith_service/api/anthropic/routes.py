"""The Anthropic-style routes."""

from dataclasses import replace

from fastapi import APIRouter, Response
from typing_extensions import TypedDict

from tinsmith.errors import TinsmithError

from ..openai.answering import OR_EVENTS, ServingRoute, answer
from ..openai.chats import chat_order
from ..openai.starting import read_order, start
from ..rpcs import BULKY_JSON
from ..web import Context, takes
from .body import CountBody, MessageBody
from .errors import AnthropicFailure, describe
from .reply import AssistantMessage, MessageReply


class TokenCount(TypedDict):
    input_tokens: int


class _Route(ServingRoute):
    def error_body(self, error: TinsmithError) -> AnthropicFailure:
        return describe(error)


router = APIRouter(
    prefix="/v1",
    tags=["Anthropic-style serving"],
    route_class=_Route,
    responses={"default": {"description": "It failed.", "model": AnthropicFailure}},
)


@router.post("/messages", response_model=AssistantMessage, responses=OR_EVENTS)
@takes(BULKY_JSON)
async def create_message(context: Context, body: MessageBody) -> Response:
    """A chat completion in the form of Anthropic's Messages API."""
    # Every request has a max_tokens, often one that was chosen for a far longer context.
    started = await start(context, body.as_chat(), lambda *given: replace(chat_order(*given), clips=True))
    return await answer(context, started, MessageReply(started.order))


@router.post("/messages/count_tokens")
@takes(BULKY_JSON)
async def count_message_tokens(context: Context, body: CountBody) -> TokenCount:
    """The length of the prompt that these messages make."""
    order = await read_order(context, body.as_chat(), chat_order)
    return {"input_tokens": len(order.prompts[0].tokens)}
