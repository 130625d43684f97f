"""Turning a prompt into tokens, and a sample into a reply that shows all that the model wrote."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from tinsmith.chat import Message, as_text
from tinsmith.chat.reading import ReplyReader
from tinsmith.errors import BadRequestError
from tinsmith.protocol.wire import unpack_tensor
from tinsmith.v1 import sampling_pb2, text_pb2

from ...text.tokenizer import Tokenizer


class Reply(NamedTuple):
    text: str
    """The whole reply, with its reasoning and tool calls in tags. This is what the export has."""
    message: Message | None = None
    """The reply in parts, if it has reasoning or tool calls."""
    truncated: bool = False
    error: str = ""
    """Why the model gave no reply."""

    @property
    def calls(self) -> list[tuple[str, dict[str, str]]]:
        """Each tool call's name, and its arguments as text."""
        functions = [call["function"] for call in (self.message or {}).get("tool_calls", ())]
        return [(each["name"], {name: _text(value) for name, value in each["arguments"].items()}) for each in functions]


class Prompt(NamedTuple):
    tokens: Sequence[int]
    read: Callable[[list[int]], Message]
    """Parses the tokens that follow the prompt."""

    def reply(self, outcome: sampling_pb2.SampleOutcome) -> Reply:
        if outcome.HasField("error"):
            return Reply("", error=outcome.error.message)
        [sequence] = outcome.response.sequences
        tokens = unpack_tensor(sequence.tokens).tolist()
        truncated = sequence.stop_reason == sampling_pb2.STOP_REASON_LENGTH
        message = self.read(tokens if truncated else tokens[:-1])  # The end token is no part of the text.
        text = as_text(message)
        return Reply(text, None if text == message["content"] else message, truncated)


def plain_prompt(tokenizer: Tokenizer, text: str) -> Prompt:
    tokens = tokenizer.tokenize(text_pb2.TokenizeRequest(text=text)).tokens
    return Prompt(tokens, lambda sampled: {"content": tokenizer.vocabulary.decode_after(sampled)})


def chat_prompt(tokenizer: Tokenizer, chat_format: text_pb2.ChatFormat, text: str) -> Prompt:
    if not (chat_format.template or tokenizer.chats.template):
        raise BadRequestError(f"{tokenizer.model.name} has no chat template, so set “Format” to “Plain text”")
    renderer, messages = tokenizer.chats.renderer(chat_format), [{"role": "user", "content": text}]
    reader = renderer.reader(messages)
    # The prompt offers no tools, but a model that was trained with some may call them. Read as content, the call
    # would lose its markers. A template whose calls cannot be read back keeps the reader that it has.
    with suppress(BadRequestError):
        reader = ReplyReader(renderer.grammar(with_calls=True), [], reader.opened, reader.continues, reader.closed)
    return Prompt(renderer.prompt(messages), reader.read)


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
