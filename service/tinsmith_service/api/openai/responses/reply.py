"""A sample as a response's output items, and as the events that build them."""

import itertools
import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from typing_extensions import TypedDict

from tinsmith.errors import TinsmithError
from tinsmith.v1.sampling_pb2 import SampleResponse

from ..blocks import Block, BlockReply, Event
from ..errors import describe
from ..order import Order
from .body import UNENCRYPTED, ResponseBody

_STEMS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
"""Of the names of a block's events."""
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_ECHOED = {"instructions", "max_output_tokens", "temperature", "top_p", "metadata", "text", "tool_choice", "tools"}


class ModelResponse(TypedDict):
    """It also repeats the request's options. `output` has `reasoning`, `message` and `function_call` items."""

    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Literal["in_progress", "completed", "incomplete"]
    incomplete_details: dict[str, str] | None
    error: None
    output: list[dict[str, Any]]
    usage: dict[str, Any] | None


class ResponseReply(BlockReply):
    def __init__(self, order: Order, body: ResponseBody) -> None:
        super().__init__(order)
        self._id, self._numbers = secrets.token_hex(12), itertools.count()
        self._options = {"tools": [], "tool_choice": "auto"} | body.model_dump(
            include=_ECHOED, exclude_none=True, by_alias=True
        )
        self._options |= {"parallel_tool_calls": body.parallel_tool_calls is not False, "store": False}
        self._begun: ModelResponse = {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": body.model,
            "status": "in_progress",
            "incomplete_details": None,
            "error": None,
            "output": [],
            "usage": None,
        }

    def result(self, response: SampleResponse) -> dict[str, Any]:
        cut = self.last.finish_reason == "length"
        return {**self._options, **self._begun} | {
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": [self._item(block) for block in self.blocks],
            "usage": self._usage(response),
        }

    def opening(self, prompt: int, response: SampleResponse | None) -> bytes:
        begun = {**self._options, **self._begun}
        return b"".join(
            self.send({"type": f"response.{name}", "response": begun}) for name in ("created", "in_progress")
        )

    def closing(self, responses: Sequence[SampleResponse]) -> bytes:
        result = self.result(responses[0])
        return self.send({"type": f"response.{result['status']}", "response": result})

    def failure(self, error: TinsmithError) -> bytes:
        """The event's own fields are the documented ones, and `error` is what makes the official client raise."""
        return self.send({**describe(error), "type": "error", "error": describe(error)})

    def send(self, data: Event) -> bytes:
        return super().send(data | {"sequence_number": next(self._numbers)})

    def begun(self, block: Block) -> Iterator[Event]:
        empty: Event = {} if block.kind == "call" else {"content": []}
        item = self._item(block) | empty | {"status": "in_progress"}
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if block.kind != "call":
            yield self._about(block, "content_part.added") | {"part": _part(block)}

    def grown(self, block: Block, piece: str) -> Event:
        return self._about(block, f"{_STEMS[block.kind]}.delta") | {"delta": piece}

    def ended(self, block: Block) -> Iterator[Event]:
        done = self._about(block, f"{_STEMS[block.kind]}.done")
        if block.kind == "call":
            yield done | {"name": block.name, "arguments": block.text}
        else:
            yield done | {"text": block.text}
            yield self._about(block, "content_part.done") | {"part": _part(block)}
        yield {"type": "response.output_item.done", "output_index": block.index, "item": self._item(block)}

    def _about(self, block: Block, name: str) -> Event:
        about: Event = {"type": f"response.{name}", "item_id": self._item_id(block), "output_index": block.index}
        about |= {} if block.kind == "call" else {"content_index": 0}
        return about | {"logprobs": []} if name.startswith("output_text") else about

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._id}{block.index}"

    def _item(self, block: Block) -> dict[str, Any]:
        cut = self.last.finish_reason == "length" and block is self.blocks[-1] and block.kind != "call"
        item = {"id": self._item_id(block), "status": "incomplete" if cut else "completed"}
        match block.kind:
            case "reasoning":
                copy = UNENCRYPTED + block.text if block.text else None
                return {
                    **item,
                    "type": "reasoning",
                    "summary": [],
                    "content": [_part(block)],
                    "encrypted_content": copy,
                }
            case "text":
                return {**item, "type": "message", "role": "assistant", "content": [_part(block)]}
            case "call":
                call = {"call_id": block.call_id, "name": block.name, "arguments": block.text}
                return {**item, "type": "function_call", **call}

    def _usage(self, response: SampleResponse) -> dict[str, Any]:
        given, drawn = len(self.order.prompts[0].tokens), response.sequences[0].tokens.shape[0]
        reasoning = "".join(block.text for block in self.blocks if block.kind == "reasoning")
        reasoned = len(self.order.tokenizer.backend.encode(reasoning, add_special_tokens=False))
        return {
            "input_tokens": given,
            "input_tokens_details": {"cached_tokens": response.prompt_cache_hit_tokens, "cache_write_tokens": 0},
            "output_tokens": drawn,
            "output_tokens_details": {"reasoning_tokens": min(reasoned, drawn)},
            "total_tokens": given + drawn,
        }


def _part(block: Block) -> dict[str, Any]:
    part: dict[str, Any] = {"type": _STEMS[block.kind], "text": block.text}
    return part | {"annotations": [], "logprobs": []} if block.kind == "text" else part
