"""A sample as a message's content blocks, and as the events that build them."""

import json
import secrets
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from typing_extensions import TypedDict

from tinsmith.errors import TinsmithError
from tinsmith.v1.sampling_pb2 import SampleResponse

from ..openai.blocks import Block, BlockReply, Event
from ..openai.order import Order
from .errors import describe

SIGNATURE = "unsigned"
"""Clients expect thinking to have one, and send it back."""
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}

StopReason = Literal["end_turn", "tool_use", "stop_sequence", "max_tokens", "model_context_window_exceeded"]


class MessageUsage(TypedDict):
    """The prompt's tokens are the sum of `input_tokens` and `cache_read_input_tokens`."""

    input_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int


class AssistantMessage(TypedDict):
    """`content` has `thinking`, `text` and `tool_use` blocks."""

    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[dict[str, Any]]
    stop_reason: StopReason | None
    stop_sequence: str | None
    usage: MessageUsage


class MessageReply(BlockReply):
    def __init__(self, order: Order) -> None:
        super().__init__(order)
        self._begun: AssistantMessage = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": order.body.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(cached=0, drawn=0),
        }

    def result(self, response: SampleResponse) -> AssistantMessage:
        drawn = response.sequences[0].tokens.shape[0]
        return {
            **self._begun,
            "content": list(map(_content, self.blocks)),
            "stop_reason": (reason := self._stop_reason(drawn)),
            "stop_sequence": self.last.stop if reason == "stop_sequence" else None,
            "usage": self._usage(response.prompt_cache_hit_tokens, drawn),
        }

    def opening(self, prompt: int, response: SampleResponse | None) -> bytes:
        return self.send({"type": "message_start", "message": self._begun})

    def closing(self, responses: Sequence[SampleResponse]) -> bytes:
        message = self.result(responses[0])
        delta = {"stop_reason": message["stop_reason"], "stop_sequence": message["stop_sequence"]}
        ending = self.send({"type": "message_delta", "delta": delta, "usage": message["usage"]})
        return ending + self.send({"type": "message_stop"})

    def failure(self, error: TinsmithError) -> bytes:
        return self.send(dict(describe(error)))

    def begun(self, block: Block) -> Iterator[Event]:
        empty = _content(block) | ({"signature": ""} if block.kind == "reasoning" else {})
        yield {"type": "content_block_start", "index": block.index, "content_block": empty}

    def grown(self, block: Block, piece: str) -> Event:
        return _delta(block, *_DELTAS[block.kind], piece)

    def ended(self, block: Block) -> Iterator[Event]:
        if block.kind == "reasoning":
            yield _delta(block, "signature_delta", "signature", SIGNATURE)
        yield {"type": "content_block_stop", "index": block.index}

    def _stop_reason(self, drawn: int) -> StopReason:
        if self.last.finish_reason == "length":
            return "max_tokens" if drawn == self.order.max_tokens else "model_context_window_exceeded"
        return "tool_use" if self.last.calls else "stop_sequence" if self.last.stop else "end_turn"

    def _usage(self, cached: int, drawn: int) -> MessageUsage:
        return {
            "input_tokens": len(self.order.prompts[0].tokens) - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": drawn,
        }


def _content(block: Block) -> dict[str, Any]:
    match block.kind:
        case "reasoning":
            return {"type": "thinking", "thinking": block.text, "signature": SIGNATURE}
        case "text":
            return {"type": "text", "text": block.text}
        case "call":
            return {
                "type": "tool_use",
                "id": block.call_id,
                "name": block.name,
                "input": json.loads(block.text or "{}"),
            }


def _delta(block: Block, kind: str, field: str, piece: str) -> Event:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, field: piece}}
