"""Streams a sample's tokens. Progress messages may be lost or repeated; the final outcome is authoritative."""

import asyncio
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable

from tinsmith.errors import APIConnectionError
from tinsmith.protocol.versions import pack_versions, unpack_versions
from tinsmith.protocol.wire import pack_tensor, unpack_tensor
from tinsmith.v1.common_pb2 import Error
from tinsmith.v1.sampling_pb2 import SampledSequence, SampleOutcome, SampleResponse
from tinsmith_store.messaging.messages import SampleProgress

from .outcomes import response_of


class Feed:
    """Yields a sample's index and its next part. Only a sample's last part has a stop reason, and it may be empty."""

    response: SampleResponse
    """The whole response, set once the iteration has ended."""
    _outcome: asyncio.Task[SampleOutcome]

    def __init__(self) -> None:
        self._tokens: dict[int, list[int]] = defaultdict(list)
        self._ended: set[int] = set()
        self._parts: deque[tuple[int, SampledSequence]] = deque()
        self._news = asyncio.Event()
        self._diverged = False
        self.on_divergence: Callable[[Error], None] = lambda _: None
        """Told of the one failure that the sample's outcome does not show."""

    @property
    def sampled_tokens(self) -> int:
        return sum(map(len, self._tokens.values()))

    def follow(self, outcome: asyncio.Task[SampleOutcome]) -> None:
        self._outcome = outcome
        outcome.add_done_callback(lambda _: self._news.set())

    def close(self) -> None:
        self._outcome.cancel()

    def add(self, progress: SampleProgress) -> None:
        parts = SampleResponse.FromString(progress.body).sequences
        for index, offset, part in zip(progress.indices, progress.offsets, parts, strict=True):
            self._take(index, offset, part)
        self._news.set()

    async def beginning(self) -> None:
        """Waits for the first tokens, and raises the error of a sample that fails before it has any."""
        await self._news.wait()
        if self._outcome.done() and not self._parts:
            await self.ending()

    async def ending(self) -> SampleResponse:
        """Waits for the whole response, without consuming the streamed parts."""
        return response_of(await self._outcome)

    async def __aiter__(self) -> AsyncIterator[tuple[int, SampledSequence]]:
        while not self._outcome.done():
            await self._news.wait()
            self._news.clear()
            while self._parts:
                yield self._parts.popleft()
            self._require_one_story()
        response = await self.ending()
        for index, whole in enumerate(response.sequences):
            self._take(index, 0, whole)
        self._require_one_story()
        while self._parts:
            yield self._parts.popleft()
        self.response = response

    def _take(self, index: int, offset: int, part: SampledSequence) -> None:
        sent, tokens = self._tokens[index], unpack_tensor(part.tokens).tolist()
        if (known := len(sent) - offset) < 0:  # An earlier part was lost. The outcome will fill the gap.
            return
        self._diverged |= tokens[:known] != sent[offset : offset + len(tokens)]
        # A rerun also diverges if its tokens match but it stops earlier or later than what was already sent.
        self._diverged |= len(tokens) < known and bool(part.stop_reason)
        self._diverged |= len(tokens) > known and index in self._ended
        if (len(tokens) > known or part.stop_reason) and index not in self._ended and not self._diverged:
            sent += tokens[known:]
            self._parts.append((index, _from_row(part, known)))
            if part.stop_reason:
                self._ended.add(index)

    def _require_one_story(self) -> None:
        if self._diverged:
            error = APIConnectionError("a worker died, and the next drew other tokens than those sent; ask again")
            self.on_divergence(error.to_proto())
            raise error


def _from_row(part: SampledSequence, start: int) -> SampledSequence:
    if not start:
        return part
    rest = SampledSequence()
    rest.CopyFrom(part)
    for tensor in (rest.tokens, rest.logprobs, rest.topk_logprobs.tokens, rest.topk_logprobs.logprobs):
        if tensor.data:
            tensor.CopyFrom(pack_tensor(unpack_tensor(tensor)[start:]))
    del rest.versions[:]
    rest.versions.extend(pack_versions(unpack_versions(part.versions)[start:]))
    return rest
