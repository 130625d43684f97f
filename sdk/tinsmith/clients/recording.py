"""Telling the service what a run is for, and how it ended."""

import logging
import math
import os
from collections.abc import Mapping
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import fields, is_dataclass
from enum import Enum
from types import TracebackType
from typing import Any, Self

import numpy as np

from .._transport import decode
from .._transport.connection import Connection
from .._transport.encode import build
from ..errors import BadRequestError, NotFoundError, RequestCancelledError, TinsmithError
from ..futures import APIFuture, Promise
from ..protocol.masking import without_secrets
from ..protocol.wire import MAX_REASON, pack_json, printable, show
from ..types import RunEnding, RunRecord
from ..v1 import runs_pb2 as pb

HURRIED_SECONDS = 2
"""How long an error or Ctrl-C waits for the service, first for the last logs and then for the ending."""

logger = logging.getLogger("tinsmith")


class Recording:
    """A run's work, from `TrainingClient.record` to its ending. A `with` block records the ending by itself."""

    def __init__(
        self, connection: Connection, run_id: str, epoch: int, logs: set[Promise[None]], record: pb.RunRecord
    ) -> None:
        self._connection, self._logs, self._ended = connection, logs, False
        self._run: dict[str, Any] = {"run_id": run_id, "epoch": epoch}
        response = connection.call(connection.stub.RecordRun, pb.RecordRunRequest(record=record, **self._run))
        self.record: RunRecord = decode.run_record(response.record)
        """As the service has it, with its defaults filled in."""

    def end(self, ending: RunEnding = "finished", reason: str = "") -> None:
        """Say how the work ended. Only the first ending counts.

        If the service cannot be told, this logs a warning and raises nothing, so it never hides the loop's own error.
        """
        code = next((code for code, word in decode.RUN_ENDINGS.items() if word == ending), None)
        if code is None:
            raise BadRequestError(f"ending is {show(ending)}; it must be {' or '.join(decode.RUN_ENDINGS.values())}")
        if self._ended:
            return
        self._ended = True
        reason = printable(str(reason)[:MAX_REASON], keep="\n")[:MAX_REASON]
        request, connection = build(pb.RecordEndingRequest, ending=code, reason=reason, **self._run), self._connection
        patience = None if ending == "finished" else HURRIED_SECONDS
        wait(list(self._logs), patience)  # Whoever sees the ending must also see the last metrics.

        def send() -> None:
            with suppress(NotFoundError):  # A deleted run needs no ending.
                connection.call(connection.stub.RecordEnding, request)

        try:
            (sent := APIFuture(connection.start(send))).future()
            sent.result(patience)
        except TinsmithError as error:
            logger.warning("could not record that run %s ended as %s: %s", request.run_id, ending, error)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.end(*ending_of(error))


def ending_of(error: BaseException | None) -> tuple[RunEnding, str]:
    """The ending and the reason of work that raised `error`, or that raised nothing."""
    if error is None:
        return "finished", ""
    failed = isinstance(error, Exception) and not isinstance(error, RequestCancelledError)
    return "failed" if failed else "interrupted", without_secrets(f"{type(error).__name__}: {error}".removesuffix(": "))


def encode_record(settings: object, **others: Any) -> pb.RunRecord:
    if not isinstance(plain := _plain(settings), dict | None):
        raise BadRequestError(f"settings is {show(settings)}; it must be a mapping or a dataclass")
    return build(pb.RunRecord, settings=pack_json(plain, "settings"), **others)


def _plain(value: Any, depth: int = 8) -> Any:
    """A setting as JSON. Other objects go by name, since a repr with an address would differ between equal runs."""
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, str | os.PathLike):
        return os.fsdecode(value).encode(errors="backslashreplace").decode()
    if isinstance(value, int | None):
        return value
    if is_dataclass(value) and not isinstance(value, type):
        value = {each.name: getattr(value, each.name) for each in fields(value)}
    if depth and isinstance(value, Mapping):
        return {_plain(str(name)): _plain(each, depth - 1) for name, each in value.items()}
    if depth and isinstance(value, list | tuple | set | frozenset):
        ordered = value if isinstance(value, list | tuple) else sorted(value, key=str)
        return [_plain(each, depth - 1) for each in ordered]
    text = str(value)
    return getattr(value, "__qualname__", type(value).__qualname__) if " at 0x" in text else _plain(text[:200])
