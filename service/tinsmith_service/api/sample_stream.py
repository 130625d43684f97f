"""One `SampleStream` call: bundles of requests come in, and outcomes go out as they are ready."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial

from tinsmith.errors import BadRequestError, RateLimitError
from tinsmith.v1 import service_pb2 as pb
from tinsmith.v1.sampling_pb2 import SampleRequest

from ..core import Caller, Core
from ..core.outcomes import ended
from ..core.sampling import StartedSample, refused
from ..core.validation.checks import refuse_unknown_fields

NOTICE_SECONDS = 0.5
REPLY_BYTES = 1 << 20


class SampleStream:
    def __init__(self, core: Core, authenticate: Callable[[], Awaitable[Caller]]) -> None:
        self._core, self._authenticate = core, authenticate
        self._open: dict[int, StartedSample] = {}
        self._ended: asyncio.Queue[int | None] = asyncio.Queue()
        """Ids of requests with an outcome, and None when the client's side has ended."""

    async def run(
        self,
        bundles: AsyncIterator[pb.SampleStreamRequest],
        write: Callable[[pb.SampleStreamResponse], Awaitable[None]],
    ) -> None:
        reader = asyncio.create_task(self._read(bundles))
        reader.add_done_callback(partial(self._note, None))
        try:
            while self._open or not reader.done():
                response = await self._next_response()
                if reader.done():
                    reader.result()
                if response.outcomes or response.waiting_for:
                    await write(response)
            reader.result()
        finally:
            reader.cancel()
            for sample in self._open.values():
                sample.outcome.cancel()

    async def _read(self, bundles: AsyncIterator[pb.SampleStreamRequest]) -> None:
        async for bundle in bundles:
            refuse_unknown_fields(bundle, deep=False)
            for id_ in self._open.keys() & bundle.cancel:
                self._open[id_].outcome.cancel()
            if bundle.cancel and not bundle.requests:  # Like hanging up, giving work back needs no quota.
                continue
            ids = sorted(bundle.requests)
            if reused := self._open.keys() & ids:
                raise BadRequestError(f"request id {min(reused)} is still open in this stream")
            started = await self._start([bundle.requests[id_] for id_ in ids])
            for id_, sample in zip(ids, started, strict=True):
                self._open[id_] = sample
                sample.outcome.add_done_callback(partial(self._note, id_))

    async def _start(self, requests: list[SampleRequest]) -> list[StartedSample]:
        caller = await self._authenticate()
        try:
            await self._core.access.count_call(caller)
        except RateLimitError as error:  # Failing the stream would end the requests that are open too.
            return [refused(request, error) for request in requests]
        return await self._core.sampling.start(caller, requests)

    def _note(self, id_: int | None, _: object) -> None:
        self._ended.put_nowait(id_)

    async def _next_response(self) -> pb.SampleStreamResponse:
        try:
            async with asyncio.timeout(NOTICE_SECONDS):
                id_ = await self._ended.get()
        except TimeoutError:
            waiting = {sample.sampler_id: sample for sample in self._open.values()}
            return pb.SampleStreamResponse(
                waiting_for={name: self._core.sampling.waiting_for(sample) for name, sample in waiting.items()}
            )
        response, size = pb.SampleStreamResponse(), 0
        while True:
            if id_ is not None:
                outcome = ended(self._open.pop(id_).outcome)
                response.outcomes[id_].CopyFrom(outcome)
                size += outcome.ByteSize()
            if self._ended.empty() or size > REPLY_BYTES:
                return response
            id_ = self._ended.get_nowait()
