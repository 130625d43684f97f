"""Where the relay sends a role's calls: an episode on the service, or an OpenAI-style endpoint."""

import json
import ssl
from dataclasses import dataclass
from functools import cache
from http.client import HTTPResponse
from typing import Any
from urllib.parse import urlsplit
from urllib.request import HTTPHandler, HTTPSHandler, OpenerDirector, ProxyHandler, Request

from .._transport.endpoint import LOOPBACK
from ..models import read_endpoint

_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")


@dataclass(frozen=True)
class Upstream:
    url: str
    """It ends in /v1."""
    key: str
    seconds: float
    ca: bytes | None = None

    def send(self, path: str, body: dict[str, Any]) -> HTTPResponse:
        headers = {"Authorization": f"Bearer {self.key}", "Content-Type": "application/json", "User-Agent": "tinsmith"}
        if path.startswith("/messages"):
            headers |= {"x-api-key": self.key, "anthropic-version": "2023-06-01"}
        request = Request(self.url + path, json.dumps(body).encode(), headers)
        opener = _opener(self.ca, urlsplit(self.url).hostname in LOOPBACK)
        reply: HTTPResponse = opener.open(request, timeout=self.seconds)
        return reply


@dataclass(frozen=True, kw_only=True)
class Foreign(Upstream):
    """An endpoint, whose requests get the model's name and the settings that an episode would apply."""

    model: str
    temperature: float | None
    max_tokens: int

    @classmethod
    def named(cls, name: str, seconds: float, temperature: float | None, max_tokens: int) -> "Foreign":
        url, model, key = read_endpoint(name)
        return cls(url.rstrip("/"), key, seconds, model=model, temperature=temperature, max_tokens=max_tokens)

    def send(self, path: str, body: dict[str, Any]) -> HTTPResponse:
        limits = {name: min(body[name], self.max_tokens) for name in _LIMITS if isinstance(body.get(name), int)}
        body = body | limits | {"model": self.model}
        if self.temperature is not None:
            if (reply := super().send(path, body | {"temperature": self.temperature})).status != 400:
                return reply
            reply.close()  # Reasoning models take no temperature. Any other refusal comes again.
        return super().send(path, body)


@cache
def _opener(ca: bytes | None, local: bool) -> OpenerDirector:
    """It returns errors as replies, and follows no redirect, which would carry the key elsewhere."""
    opener, trusted = OpenerDirector(), ssl.create_default_context(cadata=ca.decode() if ca else None)
    for handler in (ProxyHandler({} if local else None), HTTPHandler(), HTTPSHandler(context=trusted)):
        opener.add_handler(handler)
    return opener
