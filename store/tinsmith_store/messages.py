"""The messages between the service and a worker, and between the service's replicas.

The journal is the truth and these are a doorbell: any of them may be lost, repeated or late.
"""

import asyncio
import json
import socket
import struct
from dataclasses import dataclass
from typing import Any, get_args


@dataclass(frozen=True)
class Wake:
    """To the worker: the run's journal has grown."""

    run_id: str


@dataclass(frozen=True)
class Fenced:
    """To the worker: operations were cancelled, so what it does under a lower fencing number is in vain."""

    run_id: str
    fence: int


@dataclass(frozen=True)
class Deleted:
    """To the worker."""

    run_id: str


@dataclass(frozen=True)
class StartSample:
    """To the worker. The body is a `SampleRequest` with its defaults and its seed filled in."""

    ticket: str
    """The asker's address, a slash and a number."""
    tenant_id: str
    has_adapter: bool
    alone: bool
    body: bytes
    streamed: bool = False
    """Send `SampleProgress` as tokens are drawn."""


@dataclass(frozen=True)
class CancelSample:
    """To the worker: nobody waits for this any more."""

    ticket: str


@dataclass(frozen=True)
class KeepSamples:
    """To the worker, in a cluster: one asker still waits for these."""

    tickets: list[str]


@dataclass(frozen=True)
class WeightsStored:
    """From a run's worker to all others: a sampler's weights can be fetched."""

    base_model: str
    version: str


@dataclass(frozen=True)
class Ready:
    """From the embedded worker: the model is loaded."""

    worker_id: str


@dataclass(frozen=True)
class Draining:
    """From the worker. In embedded mode, new samples then wait for its successor."""


@dataclass(frozen=True)
class Progress:
    """From the worker: the run's operation at this position has ended, or without one any may have."""

    run_id: str
    position: int | None = None


@dataclass(frozen=True)
class SampleProgress:
    """From the worker. The body is a `SampleResponse` whose sequences are new parts of samples.

    Only a sample's last part has a stop reason.
    """

    ticket: str
    indices: list[int]
    """Which sample each part belongs to."""
    offsets: list[int]
    """How many of that sample's tokens came before."""
    body: bytes


@dataclass(frozen=True)
class SampleEnded:
    """From the worker. The body is a `SampleOutcome`."""

    ticket: str
    body: bytes


@dataclass(frozen=True)
class SampleUnknown:
    """From the worker, in answer to `KeepSamples`: the request or its outcome was lost."""

    ticket: str


@dataclass(frozen=True)
class LoadFailed:
    """From the embedded worker, which then exits."""

    reason: str


@dataclass(frozen=True)
class PollSample:
    """From one API to another, which holds a sample for its client to collect."""

    ticket: str
    tenant_id: str
    sample_id: str
    seconds: float
    cancel: bool


@dataclass(frozen=True)
class SamplePolled:
    """The answer. The body is a `SampleOutcome`, unless the sample waits or is unknown."""

    ticket: str
    known: bool
    waiting_for: str = ""
    body: bytes = b""


ToWorker = Wake | Fenced | Deleted | StartSample | CancelSample | KeepSamples | WeightsStored
FromWorker = Ready | Draining | LoadFailed | Progress | SampleProgress | SampleEnded | SampleUnknown
Message = ToWorker | FromWorker | PollSample | SamplePolled

_TYPES = {kind.__name__: kind for kind in get_args(Message)}
_LENGTHS = struct.Struct("<II")


def encode(message: Message) -> bytes:
    """A frame is two lengths, the message's fields as JSON, and its body. Nothing is pickled."""
    body: bytes = getattr(message, "body", b"")
    header = json.dumps(vars(message) | {"type": type(message).__name__}, default=lambda _: None).encode()
    return _LENGTHS.pack(len(header), len(body)) + header + body


def decode(frames: bytes) -> list[Message]:
    found, start = [], 0
    while start < len(frames):
        header_length, body_length = _LENGTHS.unpack_from(frames, start)
        body = start + _LENGTHS.size + header_length
        found.append(_message(frames[start + _LENGTHS.size : body], frames[body : body + body_length]))
        start = body + body_length
    return found


def _message(header: bytes, body: bytes) -> Message:
    fields: dict[str, Any] = json.loads(header)
    if "body" in fields:
        fields["body"] = body
    message: Message = _TYPES[fields.pop("type")](**fields)
    return message


class Pipe:
    """Carries frames in embedded mode."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    @classmethod
    async def over(cls, connection: socket.socket) -> "Pipe":
        return cls(*await asyncio.open_connection(sock=connection))

    def send(self, message: Message) -> None:
        if not self._writer.is_closing():
            self._writer.write(encode(message))

    async def receive(self) -> Message | None:
        """None once the other end is gone."""
        try:
            header_length, body_length = _LENGTHS.unpack(await self._reader.readexactly(_LENGTHS.size))
            return _message(await self._reader.readexactly(header_length), await self._reader.readexactly(body_length))
        except (asyncio.IncompleteReadError, ConnectionError):
            return None

    def close(self) -> None:
        self._writer.transport.abort()
