"""One WebSocket to an OpenEnv server, which is one instance of its environment.

OpenEnv's own client takes seconds to import, and gives an error's code only inside its text.
"""

import json
import math
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

from ..errors import TinsmithError
from ..extras import require_extra
from ..protocol.wire import show

MAX_MESSAGE_BYTES = 100 * 2**20


class EnvError(TinsmithError):
    """The environment failed, or could not be reached."""


class EnvTimeoutError(EnvError):
    pass


class InvalidActionError(EnvError):
    """The environment rejected an action. The session can still be used."""


class FatalActionError(EnvError):
    """The environment rejected an action, and closed the session."""


class NoSessionError(EnvError):
    """No session could be opened, but a retry may succeed. If the server is full, `capacity` is its session limit."""

    def __init__(self, message: str, capacity: int | None = None) -> None:
        super().__init__(message)
        self.capacity = capacity


@dataclass(frozen=True)
class Observation:
    fields: dict[str, Any]
    reward: float
    done: bool
    metadata: dict[str, Any]


class Session:
    def __init__(self, url: str, timeout: float, direct: bool) -> None:
        """`direct` bypasses any proxy that is set in environment variables."""
        require_extra("openenv", "playing an environment", ["websockets"])
        from websockets.exceptions import WebSocketException
        from websockets.sync.client import connect

        self._timeout, self._failures, self._sound = timeout, (WebSocketException, OSError), False
        options: dict[str, Any] = {"proxy": None} if direct else {}
        self._open = ExitStack()
        try:
            # No pings: an environment that blocks its event loop cannot answer them.
            options |= {"open_timeout": timeout, "close_timeout": 1, "ping_interval": None}
            self._socket = self._open.enter_context(connect(url, max_size=MAX_MESSAGE_BYTES, **options))
        except self._failures as error:
            raise NoSessionError(f"cannot connect to {url}: {error}") from None

    def reset(self, arguments: Mapping[str, Any]) -> Observation:
        return self._ask("reset", arguments)

    def step(self, action: Mapping[str, Any]) -> Observation:
        return self._ask("step", action)

    def close(self) -> None:
        if self._sound:
            with suppress(*self._failures):
                self._socket.send('{"type": "close"}')
                self._socket.recv(self._timeout)  # The server closes the socket once the session's slot is free.
        self._open.close()

    def _ask(self, kind: str, data: Mapping[str, Any]) -> Observation:
        self._sound = False
        try:
            with suppress(*self._failures):  # A full server sends an error and closes. That error can still be read.
                self._socket.send(json.dumps({"type": kind, "data": data}))
            message = self._socket.recv(self._timeout)
        except TimeoutError:
            raise EnvTimeoutError(f"{kind} got no answer in {self._timeout:g} s") from None
        except self._failures as error:
            raise EnvError(f"the connection ended during {kind}: {error}") from None
        self._sound = True
        try:
            reply = json.loads(message)
            if reply["type"] == "error":
                raise _error(kind, reply["data"], data)
            return _observation(reply["data"])
        except (ValueError, LookupError, TypeError, AttributeError):
            raise EnvError(f"the answer to {kind} is no observation: {show(message)}") from None


def _observation(data: Mapping[str, Any]) -> Observation:
    fields, reward = dict(data["observation"]), float(data.get("reward") or 0)
    if not math.isfinite(reward):
        raise EnvError(f"the reward is {reward}")
    metadata = dict(fields.pop("metadata", None) or data.get("metadata") or {})
    return Observation(fields, reward, bool(data.get("done")), metadata)


def _is_about(action: Mapping[str, Any], problem: Mapping[str, Any]) -> bool:
    """Whether a Pydantic error is about `action`: it names one of its fields, or quotes it whole if one is missing."""
    return bool(problem["loc"] and problem["loc"][0] in action) or problem.get("input") == action


def _error(kind: str, data: Mapping[str, Any], sent: Mapping[str, Any]) -> EnvError:
    code, message = data.get("code"), str(data.get("message"))
    if code == "CAPACITY_REACHED":
        return NoSessionError(message, data.get("max_sessions"))
    errors = data.get("errors", ())
    if problems := [f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in errors]:
        message = "; ".join(problems)
    # The server sends the same code if the environment builds an invalid observation, so check what the errors name.
    if code in ("VALIDATION_ERROR", "INVALID_JSON") and kind == "step" and all(_is_about(sent, e) for e in errors):
        return InvalidActionError(message)
    # OpenEnv cannot write the exception of a Pydantic validator as JSON, and gives up with this message in its place.
    if code == "SESSION_ERROR" and kind == "step" and "Unable to serialize unknown type" in message:
        return FatalActionError("it failed one of the environment's validators")
    return EnvError(f"{kind} failed: {message}")
