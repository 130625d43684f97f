"""Carries all of a client's sample requests over one stream, and sends them again if it breaks."""

import itertools
import queue
import threading
from collections.abc import Iterator

import grpc

from ..errors import TinsmithError, from_proto
from ..futures import Promise
from ..v1 import sampling_pb2
from ..v1 import service_pb2 as pb
from .connection import Connection, Retry
from .threads import in_background

BUNDLE_BYTES = 1 << 20

Outbox = queue.SimpleQueue[tuple[int, sampling_pb2.SampleRequest] | None]


class SampleStream:
    """The stream lives only while a request is open."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._ids = itertools.count()
        self._lock = threading.Lock()
        self._open: dict[int, tuple[sampling_pb2.SampleRequest, Promise[sampling_pb2.SampleResponse]]] = {}
        self._outbox: Outbox | None = None
        self._waiting_for: dict[str, str] = {}

    def submit(self, request: sampling_pb2.SampleRequest) -> Promise[sampling_pb2.SampleResponse]:
        sampler_id = request.sampler_id
        promise: Promise[sampling_pb2.SampleResponse] = Promise(
            lambda: self._connection.trouble or self._waiting_for.get(sampler_id, "the service to generate it")
        )
        with self._lock:
            id_ = next(self._ids)
            self._open[id_] = request, promise
            if self._outbox is None:
                self._outbox = queue.SimpleQueue()
                in_background(self._run)
            self._outbox.put((id_, request))
        return promise

    def _run(self) -> None:
        retry = Retry(self._connection)
        while True:
            with self._lock:
                if not self._open:
                    self._outbox, self._waiting_for = None, {}
                    return
                self._outbox = outbox = Outbox()
                for id_, (request, _) in self._open.items():
                    outbox.put((id_, request))
            try:
                try:
                    self._exchange(outbox, retry)
                except (grpc.RpcError, ValueError) as error:
                    retry.pause_or_raise(error)
            except TinsmithError as error:
                with self._lock:
                    failed, self._open = self._open, {}
                for _, promise in failed.values():
                    promise.fail(error)
                retry = Retry(self._connection)

    def _exchange(self, outbox: Outbox, retry: Retry) -> None:
        """Returns when nothing is open."""
        try:
            responses = self._connection.stub.SampleStream(_bundles(outbox), metadata=self._connection.metadata)
            for response in responses:
                retry.succeeded()
                self._waiting_for = dict(response.waiting_for)
                with self._lock:
                    ended = [(self._open.pop(id_)[1], outcome) for id_, outcome in response.outcomes.items()]
                for promise, outcome in ended:
                    if outcome.HasField("error"):
                        promise.fail(from_proto(outcome.error))
                    else:
                        promise.set_result(outcome.response)
                if not self._open:
                    responses.cancel()  # A request that slips in now is sent again on the next stream.
                    return
        finally:
            outbox.put(None)


def _bundles(outbox: Outbox) -> Iterator[pb.SampleStreamRequest]:
    """Whatever has gathered while the last bundle was being sent."""
    bundle, size = pb.SampleStreamRequest(), 0
    while entry := outbox.get():
        id_, request = entry
        if size and size + request.ByteSize() > BUNDLE_BYTES:
            yield bundle
            bundle, size = pb.SampleStreamRequest(), 0
        bundle.requests[id_].CopyFrom(request)
        size += request.ByteSize()
        if outbox.empty():
            yield bundle
            bundle, size = pb.SampleStreamRequest(), 0
