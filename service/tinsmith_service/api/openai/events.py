"""A reply as server-sent events."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from typing import Protocol

from fastapi.responses import StreamingResponse
from pydantic_core import to_json
from starlette.types import Receive, Scope, Send

from tinsmith.errors import TinsmithError
from tinsmith.v1.sampling_pb2 import SampledSequence, SampleResponse

from ...core.common import in_thread_if_large
from ...core.errors import public_error
from ...core.sampling.feed import Feed
from .order import Order

KEEP_ALIVE_SECONDS = 2
BACKLOG = 64
"""How many parts are serialized ahead of the client. Further parts wait in their feeds, which take less memory."""


class Reply(Protocol):
    """Serializes one request's reply, whole or as events. This is CPU-bound, so large replies need a thread."""

    order: Order

    def whole(self, responses: Sequence[SampleResponse]) -> bytes: ...

    def opening(self, prompt: int, response: SampleResponse | None) -> bytes:
        """A prompt's first events. `response` is required if the request asks for the prompt's logprobs."""

    def events(self, prompt: int, sample: int, part: SampledSequence) -> bytes:
        """Empty while all the new text is held back, such as the possible start of a stop string."""

    def closing(self, responses: Sequence[SampleResponse]) -> bytes: ...

    def failure(self, error: TinsmithError) -> bytes: ...


class EventStream(StreamingResponse):
    media_type = "text/event-stream"

    def __init__(self, reply: Reply, feeds: Sequence[Feed], waiting_for: Callable[[], str]) -> None:
        self._reply, self._feeds, self._waiting_for = reply, feeds, waiting_for
        self._ready: asyncio.Queue[bytes | Exception | None] = asyncio.Queue(BACKLOG)
        """Each item is some events, an error, or None when a prompt's samples have all ended."""
        # nginx would otherwise collect the events.
        super().__init__(self._events(), headers={"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Cleans up when the stream ends or the client hangs up.

        The generator cannot do that, since it may never have started.
        """
        writers = [asyncio.create_task(self._write(prompt, feed)) for prompt, feed in enumerate(self._feeds)]
        try:
            await super().__call__(scope, receive, send)
        finally:
            for writer, feed in zip(writers, self._feeds, strict=True):
                writer.cancel()
                feed.close()

    async def _events(self) -> AsyncIterator[bytes]:
        unfinished = len(self._feeds)
        while unfinished:
            try:
                async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                    news = await self._ready.get()
            except TimeoutError:
                yield f": waiting for {' '.join(self._waiting_for().split())}\n\n".encode()
                continue
            if isinstance(news, Exception):
                yield self._reply.failure(public_error(news))
                return
            if news is None:
                unfinished -= 1
            elif news:
                yield news
        responses = [feed.response for feed in self._feeds]
        yield await in_thread_if_large(responses[0].ByteSize(), partial(self._reply.closing, responses))

    async def _write(self, prompt: int, feed: Feed) -> None:
        try:
            await self._follow(prompt, feed)
        except Exception as error:
            await self._ready.put(error)
        else:
            await self._ready.put(None)

    async def _follow(self, prompt: int, feed: Feed) -> None:
        reply, order = self._reply, self._reply.order
        # A prompt's logprobs come first in each choice but arrive last from the worker, so wait for the end.
        response = await feed.ending() if order.scores_prompt else None
        size = order.n * (response.ByteSize() if response else 4 * len(order.prompts[prompt].tokens))
        await self._ready.put(await in_thread_if_large(size, partial(reply.opening, prompt, response)))
        async for sample, part in feed:
            await self._ready.put(
                await in_thread_if_large(part.ByteSize(), partial(reply.events, prompt, sample, part))
            )


def event(data: object, name: str = "") -> bytes:
    return (f"event: {name}\n".encode() if name else b"") + b"data: %s\n\n" % to_json(data)
