"""The process from which agents' processes are forked, so that Python and the API clients are imported only once.

It kills and reaps them too, and does so for all of them when its parent goes, however that ends.
"""

import asyncio
import importlib.util
import inspect
import json
import os
import pkgutil
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from .._loading import load_named

CLIENTS = ("openai.resources.chat", "anthropic.resources")
"""They read their URL and key only when a client is made, which other modules may do as they are imported."""
NOT_THE_MODELS = (ConnectionError, TimeoutError, MemoryError)
OUTPUT_BYTES = 2**22


def main(control: socket.socket, agent: str | list[str]) -> None:
    """Serves `start`, with a channel and a log, and `stop PID`. The answers are the id and the exit code."""
    for name in CLIENTS if isinstance(agent, str) else ():
        if importlib.util.find_spec(name.partition(".")[0]):
            pkgutil.resolve_name(name)
    children: set[int] = set()
    try:
        while (received := socket.recv_fds(control, 64, 2))[0]:
            request, files, *_ = received
            if request != b"start":
                children.remove(child := int(request.split()[1]))
                answer = _stop(child)
            elif answer := os.fork():
                os.setpgid(answer, answer)
                children.add(answer)
                for file in files:
                    os.close(file)
            else:
                control.close()
                _become_agent(agent, *files)
            control.send(b"%d" % answer)
    finally:
        for child in children:
            _stop(child)


def _stop(child: int) -> int:
    """A child is reaped only here, so its id cannot have passed to another process."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(child, signal.SIGKILL)
    os.kill(child, signal.SIGKILL)  # It may have left its group.
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def _become_agent(agent: str | list[str], channel: int, log: int) -> None:
    try:
        os.set_inheritable(channel, False)
        for stream in (1, 2):
            os.dup2(log, stream)
        _serve(agent, Connection(channel))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _serve(agent: str | list[str], channel: Connection) -> None:
    os.environ.update(json.loads(channel.recv_bytes()))
    sys.argv = sys.argv[:1]
    try:
        run = _function(agent) if isinstance(agent, str) else lambda task: _command(agent, task)
    except Exception as error:
        traceback.print_exception(error.__cause__ or error)
        channel.send_bytes(json.dumps({"error": str(error)}).encode())
        return
    channel.send_bytes(b"{}")
    while True:
        channel.send_bytes(json.dumps(run(json.loads(channel.recv_bytes()))).encode())


def _function(name: str) -> Callable[[Any], dict[str, Any]]:
    # The modules beside the agent go before installed ones, as they do where it was written.
    place = Path(name.rpartition(":")[0])
    sys.path.insert(0, str(place.resolve().parent if place.suffix == ".py" else Path.cwd()))
    function = load_named(name, "agent", "FILE.py:FUNCTION or MODULE:FUNCTION")
    # One loop serves every episode, since an async client that outlives an episode is tied to its loop.
    runner = asyncio.Runner()

    def run(task: Any) -> dict[str, Any]:
        try:
            if inspect.isawaitable(value := function(task)):
                value = runner.run(_alone(value))
            return {"value": json.loads(json.dumps(value, default=_plain))}
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            traceback.print_exc()
            return {"error": f"the agent raised {type(error).__name__}: {error}", "blameless": _is_blameless(error)}

    return run


async def _alone(work: Any) -> Any:
    """Cancels the tasks that `work` leaves, which would call the model in the next episode."""
    try:
        return await work
    finally:
        for task in (left := asyncio.all_tasks() - {asyncio.current_task()}):
            task.cancel()
        await asyncio.gather(*left, return_exceptions=True)


def _is_blameless(error: BaseException | None) -> bool:
    for _ in range(16):  # HTTP libraries wrap a socket's error, and a chain of causes can be a ring.
        if error is None or isinstance(error, NOT_THE_MODELS):
            break
        error = error.__cause__ or error.__context__
    return isinstance(error, NOT_THE_MODELS)


def _plain(value: Any) -> Any:
    """NumPy's numbers and Pydantic's models as JSON."""
    return next((getattr(value, name)() for name in ("tolist", "model_dump") if hasattr(value, name)), str(value))


def _command(words: list[str], task: Any) -> dict[str, Any]:
    # With a pipe, a child that the command left running would keep us waiting.
    with tempfile.TemporaryFile() as output:
        try:
            code = subprocess.run(words, input=json.dumps(task).encode() + b"\n", stdout=output).returncode
        except OSError as error:
            return {"error": f"cannot run {words[0]}: {error.strerror}", "blameless": True}
        if code:
            blameless = code in (os.EX_TEMPFAIL, -signal.SIGKILL)
            return {"error": f"the agent exited with code {code}", "blameless": blameless}
        output.seek(max(output.seek(0, os.SEEK_END) - OUTPUT_BYTES, 0))
        return {"printed": output.read().decode(errors="replace")}


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])), json.loads(sys.argv[2]))
