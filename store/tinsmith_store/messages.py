"""The messages between the service and a worker, and the pipe that carries them in embedded mode.

The journal is the truth and these are a doorbell: one about a run may be lost, repeated or late.
"""

import asyncio
import json
import socket
import struct
from dataclasses import dataclass
from typing import get_args


@dataclass(frozen=True)
class Wake:
    """To the worker: the run's journal has grown."""

    run_id: str


@dataclass(frozen=True)
class Release:
    """To the worker: the run was deleted."""

    run_id: str


@dataclass(frozen=True)
class StartSample:
    """To the worker. The body is a `SampleRequest` with its defaults and its seed filled in."""

    ticket: int
    tenant_id: str
    has_adapter: bool
    body: bytes


@dataclass(frozen=True)
class CancelSample:
    """To the worker: nobody waits for this any more."""

    ticket: int


@dataclass(frozen=True)
class Loaded:
    """From the worker: the model is loaded."""


@dataclass(frozen=True)
class Ready:
    """From the worker: what was in flight at the last crash is settled."""


@dataclass(frozen=True)
class LoadFailed:
    """From the worker, which then exits."""

    reason: str


@dataclass(frozen=True)
class Progress:
    """From the worker: an operation of the run has ended."""

    run_id: str


@dataclass(frozen=True)
class SampleEnded:
    """From the worker. The body is a `SampleOutcome`."""

    ticket: int
    body: bytes


Message = Wake | Release | StartSample | CancelSample | Loaded | Ready | LoadFailed | Progress | SampleEnded

_TYPES = {kind.__name__: kind for kind in get_args(Message)}
_LENGTHS = struct.Struct("<II")


class Pipe:
    """A frame is two lengths, the message's fields as JSON, and its body. Nothing is pickled."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    @classmethod
    async def over(cls, connection: socket.socket) -> "Pipe":
        return cls(*await asyncio.open_connection(sock=connection))

    def send(self, message: Message) -> None:
        if not self._writer.is_closing():
            fields = vars(message) | {"type": type(message).__name__}
            body: bytes = getattr(message, "body", b"")
            header = json.dumps(fields, default=lambda _: None).encode()
            self._writer.write(_LENGTHS.pack(len(header), len(body)) + header + body)

    async def receive(self) -> Message | None:
        """None once the other end is gone."""
        try:
            header_length, body_length = _LENGTHS.unpack(await self._reader.readexactly(_LENGTHS.size))
            fields = json.loads(await self._reader.readexactly(header_length))
            if "body" in fields:
                fields["body"] = await self._reader.readexactly(body_length)
        except (asyncio.IncompleteReadError, ConnectionError):
            return None
        message: Message = _TYPES[fields.pop("type")](**fields)
        return message

    def close(self) -> None:
        self._writer.transport.abort()
