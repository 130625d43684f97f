"""Where the service is, and the key to show it."""

import os
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from .._local import DEFAULT_GRPC_PORT, key_link
from .._wire import KEY_PATTERN, show
from ..errors import AuthenticationError, BadRequestError

LOOPBACK = ("localhost", "127.0.0.1", "::1")


@dataclass(frozen=True)
class Endpoint:
    url: str
    target: str
    secure: bool
    local: bool
    key: str = field(repr=False)


def resolve(base_url: str | None, api_key: str | None) -> Endpoint:
    url = base_url or os.environ.get("TINSMITH_URL") or f"grpc://127.0.0.1:{DEFAULT_GRPC_PORT}"
    try:
        parts = urlsplit(url.strip())
        host, port = parts.hostname, parts.port or DEFAULT_GRPC_PORT
        if parts.scheme not in ("grpc", "grpcs") or not host or parts.path.strip("/") or parts.query or parts.username:
            raise ValueError
    except ValueError:
        raise BadRequestError(
            f"the service's URL is {show(url)}; expected grpc://HOST:PORT or grpcs://HOST:PORT"
        ) from None

    key = api_key or os.environ.get("TINSMITH_API_KEY")
    if not key and host in LOOPBACK and key_link(port).exists():
        key = key_link(port).read_text()
    if not key:
        hint = f", or start a service on port {port} with `tinsmith serve`" if host in LOOPBACK else ""
        raise AuthenticationError(f"no API key for {url}: set TINSMITH_API_KEY or pass api_key{hint}")
    if not KEY_PATTERN.fullmatch(key.strip()):
        raise AuthenticationError("the API key is not valid: keys start with `tml-` and are ASCII without spaces")
    target = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    return Endpoint(url, target, parts.scheme == "grpcs", host in LOOPBACK, key.strip())
