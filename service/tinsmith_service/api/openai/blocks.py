"""One sample as a series of blocks, which is how the Responses API and Anthropic's API give a reply."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic_core import to_json

from tinsmith.v1.sampling_pb2 import SampledSequence, SampleResponse

from .events import event
from .forms import tool_call
from .order import Order
from .passages import ChoiceReader, Passage

Event = dict[str, Any]


@dataclass
class Block:
    kind: Literal["reasoning", "text", "call"]
    index: int
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """For a call, the JSON of its arguments."""
        return "".join(self.pieces)


class BlockReply(ABC):
    def __init__(self, order: Order) -> None:
        self.order, self._reader = order, ChoiceReader(order, continues=False, offset=0)
        self.blocks: list[Block] = []
        self.last = Passage()
        """The newest passage, which in the end says why the sample stopped."""

    @abstractmethod
    def result(self, response: SampleResponse) -> Mapping[str, object]: ...

    @abstractmethod
    def begun(self, block: Block) -> Iterator[Event]: ...

    @abstractmethod
    def grown(self, block: Block, piece: str) -> Event: ...

    @abstractmethod
    def ended(self, block: Block) -> Iterator[Event]: ...

    def whole(self, responses: Sequence[SampleResponse]) -> bytes:
        self.events(0, 0, responses[0].sequences[0])
        return to_json(self.result(responses[0]))

    def events(self, prompt: int, sample: int, part: SampledSequence) -> bytes:
        self.last = passage = self._reader.read(part)
        return b"".join(map(self.send, self._events(passage)))

    def send(self, data: Event) -> bytes:
        return event(data, data["type"])

    def _events(self, passage: Passage) -> Iterator[Event]:
        if passage.reasoning:
            yield from self._add(Block("reasoning", len(self.blocks)), passage.reasoning)
        # An empty reply has an empty text, or it would vanish from the conversation when it is sent back.
        if passage.text or (passage.finish_reason and not self.blocks and not passage.calls):
            yield from self._add(Block("text", len(self.blocks)), passage.text)
        for call in map(tool_call, passage.calls):
            function = call["function"]
            yield from self._add(Block("call", len(self.blocks), call["id"], function["name"]), function["arguments"])
        if passage.finish_reason:
            yield from self.ended(self.blocks[-1])

    def _add(self, new: Block, piece: str) -> Iterator[Event]:
        if not self.blocks or new.kind == "call" or new.kind != self.blocks[-1].kind:
            if self.blocks:
                yield from self.ended(self.blocks[-1])
            self.blocks.append(new)
            yield from self.begun(new)
        self.blocks[-1].pieces.append(piece)
        yield self.grown(self.blocks[-1], piece)
