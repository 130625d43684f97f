"""Starts and kills agents' processes, in each system's way. None of them outlives this process."""

import json
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import IO

from ..errors import TinsmithError
from ..systems import IS_LINUX
from ..systems.children import APART, job_object
from .agent import Agent, command_for

Stop = Callable[[], int | None]
"""Kills a process and those that it started, and returns its exit code. Call it once."""

FORKS = IS_LINUX
"""Forking imports Python and the API clients only once, but macOS's own libraries crash in a forked process."""

if sys.platform == "win32":

    class Starter(ExitStack):
        def __init__(self, agent: Agent, environment: Mapping[str, str]) -> None:
            super().__init__()
            self._command, self._environment, self._running = command_for(agent), environment, set[ExitStack]()
            self.callback(self._kill_all)

        def start(self, channel: socket.socket, log: IO[bytes]) -> Stop:
            pipe = subprocess.PIPE
            child = subprocess.Popen(self._command, stdin=pipe, stdout=pipe, stderr=log, env=self._environment, **APART)
            assert child.stdin and child.stdout
            self._running.add(job := ExitStack())
            with child.stdin, child.stdout:
                if not (pid := child.stdout.readline().strip()).isdigit():
                    child.kill()
                    raise TinsmithError(f"Python did not start for the agent, and ended with code {child.wait()}")
                job.enter_context(job_object(int(pid)))
                child.stdin.write(channel.share(int(pid)))
            return partial(self._stop, child, job)

        def _stop(self, child: subprocess.Popen[bytes], job: ExitStack) -> int:
            self._running.discard(job)
            job.close()
            return child.wait()

        def _kill_all(self) -> None:
            for job in list(self._running):
                job.close()

else:

    class Starter(ExitStack):
        def __init__(self, agent: Agent, environment: Mapping[str, str]) -> None:
            super().__init__()
            self._control, theirs = socket.socketpair()
            self._lock = threading.Lock()
            command = [sys.executable, "-Pum", f"{__package__}.host", str(theirs.fileno()), json.dumps([agent, FORKS])]
            with theirs:
                host = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, env=environment, pass_fds=[theirs.fileno()], **APART
                )
            self.callback(host.wait)
            self.callback(self._control.close)
            self.callback(self._hang_up)

        def start(self, channel: socket.socket, log: IO[bytes]) -> Stop:
            return partial(self._stop, self._ask(b"start", channel.fileno(), log.fileno()))

        def _stop(self, pid: int) -> int | None:
            with suppress(TinsmithError):  # The host kills its children as it ends.
                return self._ask(b"stop %d" % pid)
            return None

        def _ask(self, request: bytes, *files: int) -> int:
            with self._lock, suppress(OSError, ValueError):
                socket.send_fds(self._control, [request], files)
                return int(self._control.recv(64))
            raise TinsmithError("the process that starts the agents has ended")

        def _hang_up(self) -> None:
            with suppress(OSError):
                self._control.shutdown(socket.SHUT_RDWR)
