"""What the engine raises on purpose, and how a job's outcome reaches its future."""

import traceback
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")


class EngineError(Exception):
    """Work that cannot be done as asked. The engine and all other work are unharmed."""


class ConstraintError(EngineError):
    """A JSON schema, regex or grammar cannot be enforced."""


class NonFiniteError(EngineError):
    """A logprob, loss, gradient or update came out as NaN or infinity."""


def settle(future: Future[T], outcome: T | Exception) -> None:
    with suppress(InvalidStateError):  # Another thread can cancel the future at any moment.
        if isinstance(outcome, Exception):
            # The frames' locals would keep a whole pass's activations alive.
            traceback.clear_frames(outcome.__traceback__)
            future.set_exception(outcome)
        else:
            future.set_result(outcome)
