"""What the HTTP front ends share: routes that check the key before they read the body."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from typing import Annotated, Any, TypeVar

import pydantic_core
from fastapi import Depends, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.routing import APIRoute
from google.protobuf.message import Message
from starlette.requests import ClientDisconnect

from tinsmith.errors import BadRequestError, TinsmithError
from tinsmith.protocol.wire import show

from ..core import Caller, Core
from ..core.errors import public_error
from ..core.sampling.room import Party
from .decoding import MAX_FIELDS, PLAIN_BYTES
from .failures import describe_error, error_headers, name_the_field, status_of
from .gate import Gate, bearer
from .large_replies import as_large
from .read_slots import in_time
from .rpcs import PLAIN, CallLimits

T = TypeVar("T")

HUNG_UP = 499
EPISODE_ROUTES = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/messages",
    "/v1/messages/count_tokens",
)
"""All that an episode's key can do."""


@dataclass(frozen=True)
class RequestContext:
    """One request that has passed the gate."""

    gate: Gate
    caller: Caller
    request: Request
    slot: AsyncExitStack

    @property
    def core(self) -> Core:
        return self.gate.core

    async def call(self, method: str, message: Message) -> Any:
        """Calls an RPC by its name in the protos."""
        return await self.gate.call(method, self.caller, message)

    async def body(self, limits: CallLimits) -> bytes:
        return await read_body(self.request, limits.max_bytes, self.pieces(limits))

    async def pieces(self, limits: CallLimits) -> AsyncIterator[bytes]:
        """Yields the body in pieces.

        A body over `PLAIN_BYTES` takes a read slot, and keeps it until the body is stored.
        """
        stream, size = self.request.stream(), 0
        while size <= PLAIN_BYTES:
            if (piece := await anext(stream, None)) is None:
                return
            size += len(piece)
            yield piece
        slots = await self.slot.enter_async_context(self.gate.read_slots(self.caller, limits))
        async for piece in slots.paced(stream):
            yield piece

    async def wait(self, work: Awaitable[T]) -> T:
        """Awaits slow work. It first releases the request's slot, and cancels the work if the client hangs up."""
        await self.slot.aclose()
        task, hang_up = asyncio.ensure_future(work), asyncio.create_task(self._hang_up())
        try:
            await asyncio.wait([task, hang_up], return_when=asyncio.FIRST_COMPLETED)
            if not task.done():
                raise ClientDisconnect
            return task.result()
        finally:
            task.cancel()
            hang_up.cancel()

    async def _hang_up(self) -> None:
        while (await self.request.receive())["type"] != "http.disconnect":
            pass


async def _context(request: Request) -> RequestContext:
    context: RequestContext = request.scope["context"]
    return context


Context = Annotated[RequestContext, Depends(_context)]


def takes(limits: CallLimits, streamed: bool = False) -> Callable[[T], T]:
    """Sets an endpoint's limits, in place of `PLAIN`. A `streamed` endpoint reads and limits its body itself."""

    def mark(endpoint: T) -> T:
        vars(endpoint).update(limits=limits, streamed=streamed)
        return endpoint

    return mark


class ReportingRoute(APIRoute):
    """A route that reports every failure in its front end's error format."""

    def error_response(self, error: TinsmithError) -> Response:
        return JSONResponse({"error": describe_error(error)}, status_of(error), error_headers(error))

    async def serve(self, request: Request, handler: Callable[[Request], Awaitable[Response]]) -> Response:
        return await handler(request)

    async def failure(self, request: Request, error: TinsmithError) -> Response:
        return self.error_response(error)

    async def answer(self, request: Request, handler: Callable[[Request], Awaitable[Response]]) -> Response:
        try:
            return await self.serve(request, handler)
        except ClientDisconnect:
            return Response(status_code=HUNG_UP)
        except RequestValidationError as error:
            return await self.failure(request, name_the_field(error))
        except Exception as error:
            return await self.failure(request, public_error(error))

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def counting(request: Request) -> Response:
            gate: Gate = request.app.state.gate
            started, response = time.monotonic(), await self.answer(request, handler)
            gate.meters.count(f"{request.method} {self.path}", str(response.status_code), started)
            return response

        return counting


class KeyedRoute(ReportingRoute):
    """FastAPI alone would read a body of any size before it looked at a key."""

    async def serve(self, request: Request, handler: Callable[[Request], Awaitable[Response]]) -> Response:
        gate: Gate = request.app.state.gate
        limits: CallLimits = getattr(self.endpoint, "limits", PLAIN)
        key = bearer(request.headers.get("authorization", "")) or request.headers.get("x-api-key")
        caller = await gate.admit(key, limits, self.path in EPISODE_ROUTES)
        async with AsyncExitStack() as slot:
            context = RequestContext(gate, caller, request, slot)
            if not getattr(self.endpoint, "streamed", False):
                request = _ReadRequest(request, await context.body(limits), is_json=self.body_field is not None)
            request.scope["context"] = replace(context, request=request)
            try:
                response = await handler(request)
            finally:
                del request.scope["context"]  # Or a reference cycle would keep the body until the next full GC.
        # An unread reply counts against the tenant's sample memory, so a slow reader gets new samples slowly.
        if large := as_large(response):
            large.held.callback(gate.core.sampling.room.charge(Party(caller.tenant_id), large.size_bytes).release)
        return large or response


class _ReadRequest(Request):
    def __init__(self, request: Request, body: bytes, is_json: bool) -> None:
        super().__init__(request.scope, request.receive)
        self._content, self._parsed = body, parse_json(body) if is_json and body else None
        if is_json:  # Ignore the declared content type, since `curl -d` labels every body as a form.
            others = [(name, value) for name, value in self.scope["headers"] if name != b"content-type"]
            self.scope["headers"] = [*others, (b"content-type", b"application/json")]

    async def body(self) -> bytes:
        return self._content

    async def json(self) -> Any:
        return self._parsed


async def read_body(request: Request, limit: int, pieces: AsyncIterator[bytes] | None = None) -> bytes:
    if (encoding := request.headers.get("content-encoding", "identity")) != "identity":
        raise BadRequestError(f"the body has the Content-Encoding {show(encoding)}; send it uncompressed")
    body, declared = bytearray(), int(request.headers.get("content-length", 0))
    if declared <= limit:
        async with in_time("the request's body"):
            async for piece in pieces or request.stream():
                body += piece
                if len(body) > limit:
                    break
    if max(declared, len(body)) > limit:
        raise BadRequestError(f"the body takes more than {limit} bytes, which is this route's limit")
    return bytes(body)


def parse_json(body: bytes) -> Any:
    """Unlike `json`, this bounds nesting and refuses half a surrogate pair, which no proto or database can hold."""
    if body.count(b"[") + body.count(b"{") > MAX_FIELDS:  # Building that many containers holds the GIL for seconds.
        raise BadRequestError(f"the body has more than {MAX_FIELDS} brackets and braces; send less at a time")
    try:
        return pydantic_core.from_json(body.removeprefix(b"\xef\xbb\xbf"))
    except ValueError as error:
        raise BadRequestError(f"the body is not JSON: {error}") from None
