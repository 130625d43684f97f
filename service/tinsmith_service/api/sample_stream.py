"""One `SampleStream` call: bundles of requests come in, and outcomes go out as they are ready."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from io import BytesIO

from tinsmith.errors import BadRequestError, RateLimitError
from tinsmith.v1 import service_pb2 as pb
from tinsmith.v1.sampling_pb2 import SampleOutcome, SampleRequest

from ..core import Caller, Core
from ..core.common import in_thread_if_large
from ..core.sampling.outcomes import ended, serialized_pieces, size_of
from ..core.sampling.requests import REQUEST_BYTES, StartedSample, refused
from ..core.validation.checks import refuse_unknown_fields

NOTICE_SECONDS, LONGEST_NOTICE_SECONDS = 0.5, 10
"""A stream says what its samples wait for, less often the longer nothing happens. The SDK hangs up after 30 s."""
_MAP_KEY, _MAP_VALUE = 1, 2
REPLY_BYTES = 1 << 20
REFUSED_BYTES_PER_SECOND = 8 << 20
"""Clients resend every request that found the queue full.

After such refusals the stream is read at this rate, so that the retries do not take the replica's time from other
clients.
"""


class SampleStream:
    def __init__(self, core: Core, authenticate: Callable[[], Awaitable[Caller]]) -> None:
        self._core, self._authenticate = core, authenticate
        self._open: dict[int, StartedSample] = {}
        self._ended: asyncio.Queue[int | None] = asyncio.Queue()
        """Ids of requests with an outcome, and None when the client has sent more or its side has ended."""
        self._active_at = time.monotonic()

    async def run(
        self,
        bundles: AsyncIterator[pb.SampleStreamRequest],
        write: Callable[[bytes], Awaitable[None]],
    ) -> None:
        reader = asyncio.create_task(self._read(bundles))
        reader.add_done_callback(partial(self._note, None))
        try:
            while self._open or not reader.done():
                with ExitStack() as sent:
                    response = await self._next_response(sent)
                    if reader.done():
                        reader.result()
                    if response:
                        await write(response)
                del response
            reader.result()
        finally:
            reader.cancel()
            for sample in self._open.values():
                sample.free()

    async def _read(self, bundles: AsyncIterator[pb.SampleStreamRequest]) -> None:
        async for bundle in bundles:
            refuse_unknown_fields(bundle, deep=False)
            for id_ in self._open.keys() & bundle.cancel:
                self._open[id_].outcome.cancel()
            if bundle.cancel and not bundle.requests:  # Cancelling, like hanging up, counts against no quota.
                continue
            ids = sorted(bundle.requests)
            if reused := self._open.keys() & ids:
                raise BadRequestError(f"request id {min(reused)} is still open in this stream")
            started = await self._start([bundle.requests[id_] for id_ in ids])
            self._open.update(zip(ids, started, strict=True))
            for id_ in ids:
                self._open[id_].outcome.add_done_callback(partial(self._note, id_))
            if self._notice_seconds() > NOTICE_SECONDS:
                self._ended.put_nowait(None)
            crowded = [bundle.requests[id_] for id_, sample in zip(ids, started, strict=True) if sample.crowded_out]
            started.clear()  # Or this list would keep finished outcomes in memory during the wait.
            if crowded:
                await asyncio.sleep(sum(REQUEST_BYTES + each.ByteSize() for each in crowded) / REFUSED_BYTES_PER_SECOND)

    async def _start(self, requests: list[SampleRequest]) -> list[StartedSample]:
        caller = await self._authenticate()
        try:
            await self._core.access.count_call(caller)
        except RateLimitError as error:  # Failing the stream would end the requests that are open too.
            return [refused(request, error) for request in requests]
        return await self._core.sampling.start(caller, requests)

    def _note(self, id_: int | None, _: object) -> None:
        self._ended.put_nowait(id_)

    def _notice_seconds(self) -> float:
        return min(max((time.monotonic() - self._active_at) / 4, NOTICE_SECONDS), LONGEST_NOTICE_SECONDS)

    async def _next_response(self, sent: ExitStack) -> bytes:
        """Returns a serialized `SampleStreamResponse`, which may be empty.

        The memory of its samples stays reserved until `sent` closes.
        """
        try:
            async with asyncio.timeout(self._notice_seconds()):
                id_ = await self._ended.get()
        except TimeoutError:
            oldest = {sample.sampler_id: sample for sample in reversed(self._open.values())}
            waiting_for = {name: self._core.sampling.waiting_for(sample) for name, sample in oldest.items()}
            return pb.SampleStreamResponse(waiting_for=waiting_for).SerializeToString()
        outcomes, size, self._active_at = {}, 0, time.monotonic()
        while True:
            if id_ is not None:
                if (sample := self._open.pop(id_)).claim:
                    sent.callback(sample.claim.release)
                outcomes[id_] = ended(sample.outcome)
                size += size_of(outcomes[id_].response)
            if self._ended.empty() or size > REPLY_BYTES:
                break
            id_ = self._ended.get_nowait()
        if size <= 2 * REPLY_BYTES:
            return pb.SampleStreamResponse(outcomes=outcomes).SerializeToString()
        return await in_thread_if_large(size, partial(_serialized, outcomes))


def _serialized(outcomes: dict[int, SampleOutcome]) -> bytes:
    """Serializes a `SampleStreamResponse` by hand. protobuf would copy a large one three times, holding the GIL."""
    out = BytesIO()
    for id_, outcome in outcomes.items():
        with _field(out, pb.SampleStreamResponse.OUTCOMES_FIELD_NUMBER):
            out.write(bytes([_MAP_KEY << 3]) + _varint(id_, 10))
            with _field(out, _MAP_VALUE):
                out.writelines(serialized_pieces(outcome))
    return out.getvalue()


@contextmanager
def _field(out: BytesIO, number: int) -> Iterator[None]:
    """Writes a nested message. Its length prefix is known only at the end, so the prefix has a fixed width."""
    out.write(bytes([number << 3 | 2]) + _varint(0, 5))
    start = out.tell()
    yield
    out.getbuffer()[start - 5 : start] = _varint(out.tell() - start, 5)


def _varint(value: int, width: int) -> bytes:
    return bytes(value >> 7 * place & 127 | 128 * (place < width - 1) for place in range(width))
