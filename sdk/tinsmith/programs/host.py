"""The process that starts agents' processes on Linux and macOS.

It kills and reaps them too, and does so for all of them when its parent goes, however that ends.
"""

import importlib.util
import json
import os
import pkgutil
import signal
import socket
import sys
from contextlib import suppress

from .agent import Agent, become, command_for

assert sys.platform != "win32"

CLIENTS = ("openai.resources.chat", "anthropic.resources")
"""They read their URL and key only when a client is made, which other modules may do as they are imported."""


def main(control: socket.socket, agent: Agent, forks: bool) -> None:
    """Serves `start`, with a channel and a log, and `stop PID`. The answers are the id and the exit code."""
    control.set_inheritable(False)
    for name in CLIENTS if forks and isinstance(agent, str) else ():
        if importlib.util.find_spec(name.partition(".")[0]):
            pkgutil.resolve_name(name)
    children: set[int] = set()
    try:
        while (received := socket.recv_fds(control, 64, 2))[0]:
            request, files, *_ = received
            if request == b"start":
                children.add(answer := _fork(control, agent, *files) if forks else _spawn(agent, *files))
                for file in files:
                    os.close(file)
            else:
                children.remove(child := int(request.split()[1]))
                answer = _stop(child)
            control.send(b"%d" % answer)
    finally:
        for child in children:
            _stop(child)


def _fork(control: socket.socket, agent: Agent, channel: int, log: int) -> int:
    if not (child := os.fork()):
        control.close()
        os.set_inheritable(channel, False)
        for stream in (1, 2):
            os.dup2(log, stream)
        become(agent, channel)
    os.setpgid(child, child)
    return child


def _spawn(agent: Agent, channel: int, log: int) -> int:
    os.set_inheritable(channel, True)
    streams = [(os.POSIX_SPAWN_DUP2, log, stream) for stream in (1, 2)]
    command = [*command_for(agent), str(channel)]
    return os.posix_spawn(command[0], command, os.environ, file_actions=streams, setpgroup=0)


def _stop(child: int) -> int:
    """A child is reaped only here, so its id cannot have passed to another process."""
    for kill in (os.killpg, os.kill):  # It may have left its group.
        with suppress(ProcessLookupError, PermissionError):
            kill(child, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])), *json.loads(sys.argv[2]))
