"""What the serving routes share once their samples have started: the reply, whole or streamed, or the error."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from fastapi import Response
from fastapi.responses import JSONResponse

from tinsmith.errors import APIConnectionError, RateLimitError, TinsmithError
from tinsmith.v1.sampling_pb2 import SampleRequest, SampleResponse

from ...core.common import in_thread_if_large
from ...core.sampling.outcomes import response_of, size_of
from ...core.sampling.requests import StartedSample
from ..failures import error_headers, status_of
from ..web import KeyedRoute, RequestContext
from .events import EventStream, Reply
from .starting import Started

OR_EVENTS: dict[int | str, dict[str, Any]] = {
    200: {"description": "The reply; with `stream`, server-sent events.", "content": {EventStream.media_type: {}}}
}


class ServingRoute(KeyedRoute):
    def error_body(self, error: TinsmithError) -> Mapping[str, object]:
        raise NotImplementedError

    def error_response(self, error: TinsmithError) -> Response:
        response = JSONResponse(self.error_body(error), status_of(error), error_headers(error))
        if not isinstance(error, RateLimitError | APIConnectionError):  # The official clients repeat every 429 and 5xx.
            response.headers["x-should-retry"] = "false"
        return response


async def answer(context: RequestContext, started: Started, reply: Reply) -> Response:
    try:
        if started.feeds:
            if started.order.grammar:  # The worker compiles it, and a refusal must come before the status is sent.
                await context.wait(started.feeds[0].beginning())
            return EventStream(reply, started.feeds, partial(context.core.sampling.waiting_for, started.samples[0]))
        responses = await context.wait(_responses(started.samples))
    except BaseException:
        for sample in started.samples:
            sample.outcome.cancel()
        raise
    size = sum(map(size_of, responses)) + started.order.n * sum(map(SampleRequest.ByteSize, started.requests))
    return Response(await in_thread_if_large(size, partial(reply.whole, responses)), media_type="application/json")


async def _responses(started: Sequence[StartedSample]) -> list[SampleResponse]:
    return [response_of(await sample.outcome) for sample in started]
