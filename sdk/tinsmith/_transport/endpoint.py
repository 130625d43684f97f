"""The service's address and the API key for it."""

import os
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from ..errors import AuthenticationError, BadRequestError
from ..protocol.local import DEFAULT_GRPC_PORT, key_link
from ..protocol.wire import KEY_PATTERN, show
from ..systems import IS_LINUX
from .tls import FilePath, read_ca

LOOPBACK = ("localhost", "127.0.0.1", "::1")


@dataclass(frozen=True)
class Endpoint:
    url: str
    host: str
    port: int
    secure: bool
    key: str = field(repr=False)
    ca: bytes | None = field(repr=False)
    """The certificates to trust, in place of the public ones."""

    @property
    def target(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def local(self) -> bool:
        return self.host in LOOPBACK


def resolve(base_url: str | None, api_key: str | None, ca_file: FilePath | None = None) -> Endpoint:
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
        key = key_link(port).read_text(encoding="utf-8")
    if not key:
        hint = f", or start a service on port {port} with `tinsmith serve`" if host in LOOPBACK and IS_LINUX else ""
        raise AuthenticationError(f"no API key for {url}: set TINSMITH_API_KEY or pass api_key{hint}")
    if not KEY_PATTERN.fullmatch(key.strip()):
        raise AuthenticationError("the API key is not valid: keys start with `tml-` and are ASCII without spaces")
    secure = parts.scheme == "grpcs"
    return Endpoint(url, host, port, secure, key.strip(), _trusted(url, secure, ca_file))


def _trusted(url: str, secure: bool, ca_file: FilePath | None) -> bytes | None:
    if ca_file is not None:
        if not secure:
            raise BadRequestError(f"ca_file is given, but {url} does not use TLS: use grpcs://")
        return read_ca(ca_file, "ca_file")
    # A plain grpc:// URL ignores the variable, which may be meant for another service, as when running the demo.
    file = os.environ.get("TINSMITH_CA_FILE")
    return read_ca(file, "TINSMITH_CA_FILE") if secure and file else None
