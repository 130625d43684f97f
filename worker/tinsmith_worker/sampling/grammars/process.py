"""The worker's side of the child processes."""

import itertools
import os
import subprocess
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from typing import Any

from ...engine import ConstraintError


class Compiler:
    """Starts its process when the first grammar arrives. All processes end when the worker's connections close."""

    def __init__(self, tokenizer: Any, vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._lock = threading.Lock()
        self._started: tuple[subprocess.Popen[bytes], Connection] | None = None

    def compile(self, kind: str, text: str) -> "GrammarProcess":
        """Blocks until the grammar is compiled. Any thread may call it."""
        ours, theirs = Pipe()
        with theirs, self._lock:
            if self._started is None or self._started[0].poll() is not None:
                self._started = self._start()
            process, connection = self._started
            send_handle(connection, theirs.fileno(), process.pid)
        ours.send((kind, text))
        if cause := ours.recv():
            ours.close()
            raise ConstraintError(f"{kind} is refused: {cause}")
        return GrammarProcess(kind, ours)

    def close(self) -> None:
        if self._started:
            self._started[1].close()
            self._started[0].wait()

    def _start(self) -> tuple[subprocess.Popen[bytes], Connection]:
        if not hasattr(self._tokenizer, "backend_tokenizer"):
            raise ConstraintError("a constraint needs a tokenizer with a tokenizer.json, and this model has none")
        ours, theirs = Pipe()
        # The child gets none of the worker's secrets, and no Ctrl-C from the worker's terminal.
        environment = {name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"}
        environment |= {"PYTHONPATH": os.pathsep.join(sys.path), "TOKENIZERS_PARALLELISM": "false"}
        command = [sys.executable, "-P", "-m", f"{__package__}.child", str(theirs.fileno())]
        with theirs:
            process = subprocess.Popen(command, pass_fds=[theirs.fileno()], env=environment, start_new_session=True)
        ours.send((self._tokenizer.backend_tokenizer.to_str(), self._vocab_size))
        if cause := ours.recv():
            process.wait()
            raise ConstraintError(f"constraints do not work with this model's tokenizer: {cause}")
        return process, ours


@dataclass(eq=False)
class RemoteMatcher:
    """The engine's `Matcher`."""

    number: int
    steps: "list[Step]"
    mask: bytes | ConstraintError | None = None

    def advance(self, token: int) -> None:
        self.mask = None
        self.steps.append((self, token))


Step = tuple[RemoteMatcher, int | Collection[int]]


class GrammarProcess:
    """The engine's `Constraint`. Only the engine's thread may call its methods."""

    def __init__(self, kind: str, connection: Connection) -> None:
        self._kind, self._connection = kind, connection
        self._numbers = itertools.count()
        self._unsent: list[Step] = []
        self._asked: list[RemoteMatcher] = []
        """One message is out at a time, so that sending never waits for a busy process."""
        self._ended: deque[int] = deque()
        self.cause_of_end: str | None = None

    def matcher(self, stop_tokens: Collection[int]) -> RemoteMatcher:
        matcher = RemoteMatcher(next(self._numbers), self._unsent)
        self._unsent.append((matcher, stop_tokens))
        weakref.finalize(matcher, self._ended.append, matcher.number)
        return matcher

    def exchange(self, seconds: float) -> None:
        deadline = time.perf_counter() + seconds
        while self._asked or self._unsent:
            try:
                if not self._asked:
                    self._send()
                if not self._connection.poll(max(0, deadline - time.perf_counter())):
                    return
                reply = self._connection.recv()
            except (EOFError, OSError):
                reply = self.cause_of_end or "its process has ended"
            if isinstance(reply, str):
                self.cause_of_end, reply = reply, [reply] * len(self._asked)
                self.close()
            for matcher, mask in zip(self._asked, reply, strict=True):
                matcher.mask = ConstraintError(f"{self._kind} failed: {mask}") if isinstance(mask, str) else mask
            self._asked = []

    def close(self) -> None:
        self._connection.close()

    def _send(self) -> None:
        self._asked = [matcher for matcher, _ in self._unsent]
        steps = [(matcher.number, step) for matcher, step in self._unsent]
        self._unsent.clear()
        self._connection.send(([self._ended.popleft() for _ in range(len(self._ended))], steps))
