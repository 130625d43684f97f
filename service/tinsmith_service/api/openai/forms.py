"""Formats a choice for each of the two routes: text completions and chat completions."""

import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from . import shapes
from .order import Order
from .passages import NEVER, Passage, Scored


class Form(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    continues_prompt: ClassVar[bool]

    def __init__(self, order: Order) -> None:
        self.order, self._bytes_of = order, order.tokenizer.spelling.bytes_of

    @abstractmethod
    def whole(self, index: int, passage: Passage) -> Mapping[str, object]: ...

    @abstractmethod
    def chunk(self, index: int, passage: Passage) -> Mapping[str, object]: ...

    @abstractmethod
    def opening(self, index: int, echo: Passage) -> Mapping[str, object] | None:
        """The chunk that comes before any token is drawn."""

    def _label(self, token: int) -> str:
        data = self._bytes_of(token)
        try:
            return data.decode()
        except UnicodeDecodeError:  # Decoded as U+FFFD, all tokens with partial characters would look alike.
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class TextForm(Form):
    id_prefix, whole_object, chunk_object, continues_prompt = "cmpl", "text_completion", "text_completion", True

    def whole(self, index: int, passage: Passage) -> shapes.TextChoice:
        logprobs = None if self.order.top is None else self._logprobs(passage.scored)
        return {"index": index, "text": passage.text, "logprobs": logprobs, "finish_reason": passage.finish_reason}

    def chunk(self, index: int, passage: Passage) -> shapes.TextChoice:
        return self.whole(index, passage)

    def opening(self, index: int, echo: Passage) -> shapes.TextChoice | None:
        return self.whole(index, echo) if self.order.echo else None

    def _logprobs(self, scored: Sequence[Scored]) -> shapes.TextLogprobs:
        return {
            "tokens": [self._label(each.token) for each in scored],
            "token_logprobs": [each.logprob for each in scored],
            "top_logprobs": [self._top(each) for each in scored],
            "text_offset": [each.offset for each in scored],
        }

    def _top(self, scored: Scored) -> dict[str, float] | None:
        if scored.logprob is None:
            return None
        top: dict[str, float] = {}
        # If several tokens have the same text, keep the likeliest: clients read the maximum as the greedy logprob.
        for token, logprob in (*scored.top, (scored.token, scored.logprob)):
            top.setdefault(self._label(token), logprob)
        return top


class ChatForm(Form):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"
    continues_prompt = False

    def whole(self, index: int, passage: Passage) -> shapes.ChatChoice:
        message: shapes.ChatReply = {"role": "assistant", "content": passage.text, "refusal": None}
        if passage.reasoning:
            message["reasoning_content"] = passage.reasoning
        if passage.calls:
            message["content"], message["tool_calls"] = passage.text or None, list(map(tool_call, passage.calls))
        return {
            "index": index,
            "message": message,
            "logprobs": self._logprobs(passage.scored),
            "finish_reason": passage.finish_reason,
        }

    def chunk(self, index: int, passage: Passage) -> shapes.ChatChunkChoice:
        calls = [{"index": place, **tool_call(call)} for place, call in enumerate(passage.calls)]
        more = {"reasoning_content": passage.reasoning, "tool_calls": calls}
        delta = {"content": passage.text} | {name: value for name, value in more.items() if value}
        logprobs = self._logprobs(passage.scored)
        return {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": passage.finish_reason}

    def opening(self, index: int, echo: Passage) -> shapes.ChatChunkChoice:
        return {"index": index, "delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}

    def _logprobs(self, scored: Sequence[Scored]) -> shapes.ChatLogprobs | None:
        if self.order.top is None:
            return None
        content: list[shapes.DrawnTokenLogprob] = [
            {**self._entry(each.token, each.logprob), "top_logprobs": [self._entry(*other) for other in each.top]}
            for each in scored
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token: int, logprob: float | None) -> shapes.TokenLogprob:
        logprob = NEVER if logprob is None else logprob
        return {"token": self._label(token), "bytes": list(self._bytes_of(token)), "logprob": logprob}


def tool_call(call: Mapping[str, Any]) -> shapes.ToolCall:
    """The id is nine letters and digits, the only form that Mistral's chat templates accept."""
    name, arguments = call["function"]["name"], json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return {"id": f"c{secrets.token_hex(4)}", "type": "function", "function": {"name": name, "arguments": arguments}}
