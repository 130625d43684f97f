"""The processes that run an agent. Each plays one episode at a time, and has a line of its own to the relay."""

import json
import os
import re
import shlex
import shutil
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from ..errors import BadRequestError
from ..protocol.wire import show
from .agent import KILLED, Agent
from .relay import Relay, Traffic
from .starters import Starter, Stop

LOAD_SECONDS = 300
LOG_BYTES = 2000
_FUNCTION = re.compile(r"(.+\.py|[\w.]+):\w+")
_WITHHELD = re.compile(r"(TINSMITH|TINKER|ANTHROPIC|AZURE_OPENAI|OPENAI)_.*")


@dataclass(frozen=True)
class Exit:
    """How the agent ended an episode."""

    value: Any = None
    printed: str | None = None
    """A command's standard output."""
    error: str = ""
    blameless: bool = False
    """Whether the error is of a kind that the model does not cause."""
    timed_out: bool = False
    log: str = ""
    """The end of what the agent wrote to its standard error, and a function to its standard output."""


class Pool(ExitStack):
    def __init__(self, agent: str, relay: Relay) -> None:
        """Loads the agent once, so that one that cannot start fails here and not in every episode."""
        super().__init__()
        self._agent, self._relay, self._idle = _parsed(agent), relay, list[Process]()
        self._starter = self.enter_context(Starter(self._agent, _inherited()))
        self.callback(self._close_idle)
        try:
            with self.process() as first:
                if failure := first.failure:
                    raise BadRequestError(f"{failure.error}\n{failure.log}".strip())
        except BaseException:
            self.close()
            raise

    @contextmanager
    def process(self) -> Iterator["Process"]:
        """An idle process, or a new one. A command's is used once, so that what the command left running is killed."""
        try:
            process = self._idle.pop()
        except IndexError:
            process = Process(self._starter, self._relay)
        try:
            yield process
        except BaseException:
            process.close()
            raise
        if process.failure or not isinstance(self._agent, str):
            process.close()
        else:
            self._idle.append(process)

    def _close_idle(self) -> None:
        while self._idle:
            self._idle.pop().close()


class Process(ExitStack):
    def __init__(self, starter: Starter, relay: Relay) -> None:
        super().__init__()
        self.failure: Exit | None = None
        """Why the process cannot be used, if it cannot."""
        self._line = self.enter_context(relay.line())
        self._log = self.enter_context(tempfile.TemporaryFile("a+b", buffering=0))  # noqa: SIM115
        ours, theirs = socket.socketpair()
        self._channel = self.enter_context(Connection(ours.detach()))
        with theirs:
            self._kill: Stop | None = starter.start(theirs, self._log)
        self.callback(self._stop)
        if (loaded := self._exchange(self._line.environment, LOAD_SECONDS)).error:
            self.failure = replace(loaded, blameless=True)

    def run(self, task: Any, traffic: Traffic, seconds: float) -> Exit:
        self._line.traffic = traffic
        try:
            return self.failure or self._exchange(task, seconds)
        finally:
            self._line.traffic = None
            if not traffic.close():  # A thread of the agent's lives on, and its next call would join the next episode.
                self.failure = self.failure or Exit(error="the agent left a call under way")

    def _exchange(self, message: Any, seconds: float) -> Exit:
        self._log.truncate(0)
        self._log.seek(0)  # On Windows the agent writes at this position, and not at the end.
        try:
            self._channel.send_bytes(json.dumps(message).encode())
            if self._channel.poll(seconds):
                return Exit(**json.loads(self._channel.recv_bytes()), log=self._logged())
            self._stop()
            ended = Exit(error=f"the agent did not end within {seconds:g} s", timed_out=True)
        except (EOFError, OSError):
            code = self._stop()
            ended = Exit(error=f"the agent's process ended with code {code}", blameless=code == KILLED)
        self.failure = replace(ended, log=self._logged())
        return self.failure

    def _logged(self) -> str:
        self._log.seek(max(self._log.seek(0, os.SEEK_END) - LOG_BYTES, 0))
        return self._log.read(LOG_BYTES).decode(errors="replace").replace("\r\n", "\n").strip()

    def _stop(self) -> int | None:
        kill, self._kill = self._kill, None
        return kill() if kill else None


def _parsed(agent: str) -> Agent:
    if (named := _FUNCTION.fullmatch(agent)) and (" " not in agent or Path(named[1]).is_file()):
        return agent
    splitter = shlex.shlex(agent, posix=True)
    splitter.whitespace_split, splitter.commenters = True, ""
    splitter.escape = "" if sys.platform == "win32" else "\\"  # There a backslash is part of a path.
    try:
        words = list(splitter)
    except ValueError as error:
        raise BadRequestError(f"agent is {show(agent)}: {error}") from None
    if not words or not (program := shutil.which(words[0])):
        raise BadRequestError(f"agent is {show(agent)}, which is neither FILE.py:FUNCTION nor a command that can run")
    return [program, *words[1:]]  # Windows itself would not find npx.cmd as npx.


def _inherited() -> dict[str, str]:
    """Our environment, without the keys and addresses with which an agent would reach another model."""
    kept = {name: value for name, value in os.environ.items() if not _WITHHELD.fullmatch(name)}
    direct = ",".join(filter(None, [kept.get("no_proxy") or kept.get("NO_PROXY"), "127.0.0.1"]))
    proxies = {} if direct.startswith("*,") else {"no_proxy": direct, "NO_PROXY": direct}
    tracing = {"OPENAI_AGENTS_DISABLE_TRACING": "1"}  # Its traces go to OpenAI, whatever the base URL.
    return {"PYTHONIOENCODING": "utf-8"} | kept | proxies | tracing  # What it prints is read as UTF-8.
