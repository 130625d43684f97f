"""vLLM's HTTP API, as far as a sampler needs it."""

import json
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp

from tinsmith.errors import BadRequestError, InternalServerError, RequestFailedError, TinsmithError

PATIENCE = aiohttp.ClientTimeout(total=30)
"""A server that does not answer a simple call within this time counts as frozen."""
SILENCE_SECONDS = 600
"""Its API stays healthy while its engine hangs. That shows only in that no open request gets on for this long."""
NEVER = -9999.0
"""vLLM's stand-in for minus infinity, which JSON lacks."""
MESSAGE_LENGTH = 400


class VllmError(Exception):
    shown_as: type[TinsmithError] = InternalServerError
    """What a user gets if no engine takes the request."""


class UnservedError(VllmError):
    """vLLM cannot do this, or would not do it right. Asking again does not help."""

    shown_as: type[TinsmithError] = BadRequestError


class DivergedError(UnservedError):
    """An adapter might give NaN, with which the engine would fail this request alone."""

    shown_as = RequestFailedError


class LostError(VllmError):
    """vLLM did not answer, or broke off."""


class SpoiltError(LostError):
    """A NaN stays in vLLM's KV cache, and spreads to any request that later gets the same block."""


class Card(NamedTuple):
    """A base model or an adapter that the server offers."""

    name: str
    root: str
    """Where it was loaded from."""
    context_length: int | None
    """None for an adapter."""


class Row(NamedTuple):
    """One token of a prompt or a sample."""

    token: int
    logprob: float
    top: dict[int, float]
    """The likeliest tokens at its position, and itself."""


class Chunk(NamedTuple):
    rows: list[Row]
    last: bool = False
    """Whether no more tokens follow."""
    cached_tokens: int = 0
    """Only in a chunk of its own, after the last tokens."""


class Client:
    def __init__(self, url: str, key: str | None, socket: Path | None = None) -> None:
        # Each request has its own connection, since closing that is what makes vLLM stop a sample.
        options: dict[str, Any] = {"limit": 0, "force_close": True}
        self._url = url.rstrip("/")
        self._session = aiohttp.ClientSession(
            connector=aiohttp.UnixConnector(str(socket), **options) if socket else aiohttp.TCPConnector(**options),
            headers={"Authorization": f"Bearer {key}"} if key else None,
            timeout=aiohttp.ClientTimeout(total=None),
        )
        self._awaited, self._heard_at = 0, 0.0
        """How many requests wait for its engine, and when that last answered any."""

    async def close(self) -> None:
        await self._session.close()

    async def cards(self) -> list[Card]:
        """Raises `LostError` unless the server's engine is alive."""
        if self._awaited and time.monotonic() - self._heard_at > SILENCE_SECONDS:
            raise LostError(f"it has computed nothing for {SILENCE_SECONDS} s")
        async with self._call("GET", "/health", timeout=PATIENCE):
            pass
        async with self._call("GET", "/v1/models", timeout=PATIENCE) as response:
            try:
                return [
                    Card(each["id"], each["root"], each.get("max_model_len"))
                    for each in (await response.json())["data"]
                ]
            except (aiohttp.ContentTypeError, ValueError, LookupError, TypeError):
                raise UnservedError("the server does not list its models as vLLM does") from None

    async def load(self, name: str, folder: Path, stacked_experts: bool) -> None:
        body = {"lora_name": name, "lora_path": str(folder), "is_3d_lora_weight": stacked_experts}
        try:
            async with self._call_engine("/v1/load_lora_adapter", body):
                self._heard_at = time.monotonic()
        except _FaultError as error:
            await self.cards()  # It has one status for an adapter that it refuses and for a dead engine.
            raise UnservedError(str(error)) from None

    async def unload(self, name: str) -> None:
        with suppress(UnservedError):  # It does not have the adapter.
            async with self._call("POST", "/v1/unload_lora_adapter", json={"lora_name": name}, timeout=PATIENCE):
                pass

    async def complete(self, request: Mapping[str, Any]) -> AsyncGenerator[Chunk, None]:
        """Close the generator to stop the sample."""
        body = {
            **request,
            "stream": True,
            "stream_options": {"include_usage": True},
            "return_tokens_as_token_ids": True,
        }
        async with self._call_engine("/v1/completions", body) as response:
            # Not by `readline`, whose limit a long prompt's logprobs exceed.
            pending = bytearray()
            async for data in response.content.iter_any():
                self._heard_at = time.monotonic()
                pending += data
                if b"\n" not in data:
                    continue
                *lines, pending = pending.split(b"\n")
                for line in lines:
                    if line == b"data: [DONE]":
                        return
                    if line.startswith(b"data: "):
                        yield _chunk(json.loads(line.removeprefix(b"data: ")))
        raise LostError("its answer broke off")

    @asynccontextmanager
    async def _call_engine(self, path: str, body: Mapping[str, Any]) -> AsyncIterator[aiohttp.ClientResponse]:
        if not self._awaited:
            self._heard_at = time.monotonic()
        self._awaited += 1
        try:
            async with self._call("POST", path, json=body) as response:
                yield response
        finally:
            self._awaited -= 1

    @asynccontextmanager
    async def _call(self, method: str, path: str, **options: Any) -> AsyncIterator[aiohttp.ClientResponse]:
        if self._session.closed:
            raise LostError("the connection is closed")
        try:
            async with self._session.request(method, self._url + path, allow_redirects=False, **options) as response:
                if response.status == HTTPStatus.UNAUTHORIZED:
                    raise UnservedError("it refuses the worker's key; give both the same VLLM_API_KEY")
                if response.status != HTTPStatus.OK:
                    raise _error(
                        response.status, _message(await response.text(errors="replace"), response.status, path)
                    )
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            raise LostError(str(error) or "it does not answer") from None


class _FaultError(LostError):
    """An answer that blames the server, or that names a model which it no longer has."""


def _error(status: int, message: str) -> VllmError:
    return _FaultError(message) if status >= 500 or message.startswith("The model ") else UnservedError(message)


def _message(text: str, status: int, path: str) -> str:
    with suppress(ValueError, LookupError, TypeError):
        return str(json.loads(text)["error"]["message"])[:MESSAGE_LENGTH]
    return f"it answers {path} with the status {status}"


def _chunk(event: dict[str, Any]) -> Chunk:
    if error := event.get("error"):
        raise _error(error["code"], error["message"][:MESSAGE_LENGTH])
    if not event["choices"]:
        return Chunk(
            [], True, cached_tokens=(event["usage"].get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        )
    [choice] = event["choices"]
    if choice.get("finish_reason") == "abort":
        raise LostError("it gave the sample up")
    return Chunk(list(_rows(choice["logprobs"])), choice.get("finish_reason") is not None)


def _rows(found: dict[str, Any]) -> Iterator[Row]:
    for token, logprob, top in zip(found["tokens"], found["token_logprobs"], found["top_logprobs"], strict=True):
        if top is not None:  # A prompt's first token has none.
            yield Row(_id(token), _number(logprob), {_id(each): _number(own) for each, own in top.items()})


def _id(token: str) -> int:
    return int(token.removeprefix("token_id:"))


def _number(logprob: float | None) -> float:
    if logprob is None or math.isnan(logprob):
        raise SpoiltError("it gave logprobs that are not finite")
    return -math.inf if logprob == NEVER else logprob
