"""What one sample stream has yet to send."""

import math
import queue
import time
from collections.abc import Iterator
from dataclasses import dataclass

from ..futures import Promise
from ..v1 import sampling_pb2
from ..v1 import service_pb2 as pb
from .retry import jittered

BUNDLE_BYTES = 1 << 20
SILENT_SECONDS = 30
"""After this long without a response, the client ends its side of the stream.

The service responds every ten seconds or sooner. If a proxy has ended the stream, gRPC reports that only once our side
ends too.
"""


@dataclass
class OpenSample:
    id: int
    request: sampling_pb2.SampleRequest
    promise: Promise[sampling_pb2.SampleResponse]
    held_up: str | None = None
    """The rate limit that last refused this request, if any."""
    not_before: float = 0.0
    sent_at: float = math.inf
    """Infinite while it waits to be sent."""


class Outbox:
    """The queue of requests and cancellations for one stream. Any thread may add to it.

    gRPC's own thread reads `bundles`, so that thread also times the resending of rate-limited requests.
    """

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[OpenSample | int | None] = queue.SimpleQueue()
        self._held: dict[int, OpenSample] = {}
        self._first_due = self._wake_at = math.inf
        self.heard_at = time.monotonic()

    def send(self, sample: OpenSample) -> None:
        self._queue.put(sample)

    def cancel(self, id_: int) -> None:
        self._queue.put(id_)

    def close(self) -> None:
        self._queue.put(None)

    def bundles(self) -> Iterator[pb.SampleStreamRequest]:
        """Yield messages, each with the requests and cancellations queued while the previous one was being sent."""
        closed = False
        while not closed:
            ready: dict[int, OpenSample] = {}
            bundle, size = pb.SampleStreamRequest(), 0
            for entry in self._gather():
                if entry is None:
                    closed = True
                    break
                if isinstance(entry, int):
                    if not (ready.pop(entry, None) or self._held.pop(entry, None)):
                        bundle.cancel.append(entry)
                elif entry.not_before:
                    self._hold(entry)
                else:
                    ready[entry.id] = entry
            for sample in (*self._take_due(), *ready.values()):
                if size and size + sample.request.ByteSize() > BUNDLE_BYTES:
                    yield bundle
                    bundle, size = pb.SampleStreamRequest(), 0
                bundle.requests[sample.id].CopyFrom(sample.request)
                size, sample.sent_at = size + sample.request.ByteSize(), time.monotonic()
            if bundle.requests or bundle.cancel:
                yield bundle

    def _gather(self) -> Iterator[OpenSample | int | None]:
        until = min(self._wake_at if self._held else math.inf, self.heard_at + SILENT_SECONDS)
        try:
            yield self._queue.get(timeout=max(until - time.monotonic(), 0))
        except queue.Empty:
            if time.monotonic() >= self.heard_at + SILENT_SECONDS:
                yield None
            return
        for _ in range(self._queue.qsize()):
            yield self._queue.get()

    def _hold(self, sample: OpenSample) -> None:
        self._held[sample.id] = sample
        if sample.not_before < self._first_due:
            now = time.monotonic()
            self._first_due, self._wake_at = sample.not_before, now + jittered(max(sample.not_before - now, 0))

    def _take_due(self) -> list[OpenSample]:
        """Remove and return the rate-limited requests that may be sent again.

        They share one timer so that they leave in one bundle, since the rate limit counts each bundle as a call.
        """
        if (now := time.monotonic()) < self._wake_at:
            return []
        held, self._held = sorted(self._held.values(), key=lambda sample: sample.id), {}
        self._first_due = self._wake_at = math.inf
        for sample in held:
            if sample.not_before > now:
                self._hold(sample)
        return [sample for sample in held if sample.not_before <= now]
