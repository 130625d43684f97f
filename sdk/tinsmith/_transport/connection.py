"""One gRPC channel, and the rule for when to try again."""

import random
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import grpc

from ..errors import APIConnectionError, NotFoundError, from_status
from ..futures import Promise
from ..v1.service_pb2_grpc import TinsmithServiceStub
from .endpoint import resolve
from .threads import in_background

T = TypeVar("T")
Request = TypeVar("Request")
Response = TypeVar("Response")

CALL_SECONDS = 120
RETRY_SECONDS = 600
FIRST_CONTACT_SECONDS = 5
"""A service that has never answered is more likely a wrong address than a restart."""

# A stopping server cancels the calls it has.
_PASSING = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.CANCELLED)
_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
    # Without pings, a stream to a host that vanished would wait for ever.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
]


class Connection:
    def __init__(self, base_url: str | None, api_key: str | None, retry_seconds: float = RETRY_SECONDS) -> None:
        endpoint = resolve(base_url, api_key)
        self.endpoint, self.retry_seconds = endpoint, retry_seconds
        options = [*_OPTIONS, ("grpc.enable_http_proxy", int(not endpoint.local))]
        if endpoint.secure:
            self._channel = grpc.secure_channel(endpoint.target, grpc.ssl_channel_credentials(), options)
        else:
            self._channel = grpc.insecure_channel(endpoint.target, options)
        self.stub = TinsmithServiceStub(self._channel)
        self.metadata = (("authorization", f"Bearer {endpoint.key}"),)
        self.closed = threading.Event()
        self.has_answered = False
        self.trouble: str | None = None
        """Why calls are being retried, if they are."""

    def call(self, method: "grpc.UnaryUnaryMultiCallable[Request, Response]", request: Request) -> Response:
        """Retrying is safe: a call that changes a run carries a key by which the service knows a repeat."""
        return self._call(method, request, Retry(self))

    def delete(self, method: "grpc.UnaryUnaryMultiCallable[Request, Any]", request: Request) -> None:
        retry = Retry(self)
        try:
            self._call(method, request, retry)
        except NotFoundError:
            if not retry.repeating:  # Otherwise the try whose reply was lost did the deleting.
                raise

    def _call(
        self, method: "grpc.UnaryUnaryMultiCallable[Request, Response]", request: Request, retry: "Retry"
    ) -> Response:
        while True:
            try:
                self.require_open()
                response = method(request, timeout=CALL_SECONDS, metadata=self.metadata)
            except (grpc.RpcError, ValueError) as error:
                retry.pause_or_raise(error)
            else:
                retry.succeeded()
                return response

    def start(self, work: Callable[[], T]) -> Promise[T]:
        """Do blocking calls in the background."""
        promise: Promise[T] = Promise(self.explain("the service to answer"))
        in_background(lambda: promise.settle(work))
        return promise

    def explain(self, reason: str) -> Callable[[], str]:
        return lambda: self.trouble or reason

    def require_open(self) -> None:
        if self.closed.is_set():
            raise APIConnectionError("the client was closed")

    def close(self) -> None:
        self.closed.set()
        self._channel.close()


class Retry:
    """The patience of one call."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._failing_since: float | None = None

    @property
    def repeating(self) -> bool:
        return self._failing_since is not None

    def succeeded(self) -> None:
        self._failing_since = None
        self._connection.has_answered, self._connection.trouble = True, None

    def pause_or_raise(self, error: Exception) -> None:
        connection = self._connection
        connection.require_open()  # A closed channel raises ValueError.
        if not isinstance(error, grpc.RpcError):
            raise error
        details = error.details() or error.code().name
        if error.code() not in _PASSING:
            raise from_status(error.code(), details) from None
        if details.startswith("waiting for "):  # The service's own words.
            connection.has_answered, connection.trouble = True, details.removeprefix("waiting for ")
        else:
            connection.trouble = f"the service at {connection.endpoint.url} to be reachable ({details})"
        self._failing_since = self._failing_since or time.monotonic()
        waited = time.monotonic() - self._failing_since
        limit = connection.retry_seconds
        if waited >= (limit if connection.has_answered else min(limit, FIRST_CONTACT_SECONDS)):
            raise APIConnectionError(f"gave up after {waited:.0f} s of waiting for {connection.trouble}") from None
        connection.closed.wait(min(0.05 + waited / 4, 1) * random.uniform(0.5, 1))
