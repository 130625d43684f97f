"""Connects the chat protos to the SDK's renderer. These calls block, so run them in a thread."""

import json
from functools import lru_cache
from typing import Any

from tinsmith.chat import Message, Rendered, Renderer
from tinsmith.chat.template import run_jinja
from tinsmith.chat.vocabulary import Vocabulary
from tinsmith.errors import BadRequestError
from tinsmith.protocol.wire import pack_json, unpack_json
from tinsmith.v1 import text_pb2 as pb
from tinsmith_store.tables import Model

from ..catalog.chat_formats import options_of, overlaid
from ..validation.checks import in_range
from .sandbox import run_apart

MAX_MESSAGES = 1000
MAX_REPLIES = 100
"""Replies to train on in one chat. The limit is low because each reply renders the whole conversation before it."""
KEPT_RENDERERS = 64


class Chats:
    def __init__(self, model: Model, vocabulary: Vocabulary, template: str | None) -> None:
        self._model, self._vocabulary, self.template = model, vocabulary, template
        self._kept = lru_cache(KEPT_RENDERERS)(self._new_renderer)

    def renderer(self, remembered: pb.ChatFormat | None = None, given: pb.ChatFormat | None = None) -> Renderer:
        """A renderer for the request's format (`given`), merged over a run's or checkpoint's (`remembered`)."""
        if given is not None and given.end_tokens:
            raise BadRequestError("end_tokens can only be given to a run; a sample takes stop tokens")
        return self._renderer(overlaid(remembered, given or pb.ChatFormat(), self._model))

    def for_run(self, remembered: pb.ChatFormat | None, given: pb.ChatFormat) -> pb.ChatFormat:
        """The chat format to store with a run.

        The template and end tokens are filled in, so that a later change to the base model's does not affect the run.
        """
        chat_format = overlaid(remembered, given, self._model)
        ends = self._renderer(chat_format).end_tokens
        chat_format.template = chat_format.template or self.template or ""
        chat_format.end_tokens[:] = given.end_tokens or list(dict.fromkeys([*chat_format.end_tokens, *ends]))
        return chat_format

    def _renderer(self, chat_format: pb.ChatFormat) -> Renderer:
        if not (source := chat_format.template or self.template):
            raise BadRequestError(f"{self._model.name} has no chat template; give one, or text or token ids")
        return self._kept(source, json.dumps(options_of(chat_format)))

    def _new_renderer(self, source: str, options: str) -> Renderer:
        run = run_jinja if source == self.template else run_apart
        renderer = Renderer.of_vocabulary(self._vocabulary, source, json.loads(options), run)
        renderer.require_known_options()
        return renderer


def chat_of(request: pb.TokenizeRequest) -> tuple[list[Message], Any]:
    """The request's messages and tools. The renderer validates them."""
    if request.text or request.completion:
        raise BadRequestError("give text or messages, not both")
    in_range("the number of messages", len(request.messages), 1, MAX_MESSAGES)
    messages = [_message(message, f"messages[{index}]") for index, message in enumerate(request.messages)]
    return messages, unpack_json(request.tools, "tools")


def replies_of(renderer: Renderer, request: pb.TokenizeRequest) -> list[Rendered]:
    if request.replies not in (pb.REPLIES_ALL, pb.REPLIES_LAST):
        raise BadRequestError(f"replies is {request.replies}; it must be all or last")
    if request.replies == pb.REPLIES_LAST:
        return renderer.replies(*chat_of(request), train_on="last")
    count = sum(message.role == "assistant" for message in request.messages)
    in_range("the number of replies to train on", count, 0, MAX_REPLIES)
    return renderer.replies(*chat_of(request))


def as_proto(reply: Message) -> pb.ChatMessage:
    fields: dict[str, Any] = reply | {"tool_calls": pack_json(reply.get("tool_calls"))}
    return pb.ChatMessage(**fields)


def _message(message: pb.ChatMessage, field: str) -> Message:
    if message.HasField("parts") and message.content:
        raise BadRequestError(f"{field} has content and parts; give one of them")
    fields = {each.name: value for each, value in message.ListFields() if each.name != "parts"}
    content = unpack_json(message.parts, f"{field}.parts") or message.content
    calls = unpack_json(message.tool_calls, f"{field}.tool_calls")
    return fields | {"role": message.role, "content": content, "tool_calls": calls}
