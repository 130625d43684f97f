"""An agent's own process. It loads the agent, and then plays each task that comes over its channel."""

import asyncio
import inspect
import json
import os
import socket
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

from .._loading import load_named

Agent = str | list[str]
"""A function's name, or a command's words."""

NOT_THE_MODELS = (ConnectionError, TimeoutError, MemoryError)
OUTPUT_BYTES = 2**22
TEMPORARY_FAILURE = 75
"""The exit code EX_TEMPFAIL."""
KILLED = -9
"""What Python gives as the exit code after SIGKILL."""


def command_for(agent: Agent) -> list[str]:
    """Runs this file. Add the channel's descriptor, or else shake hands as on Windows."""
    return [sys.executable, "-Pum", f"{__package__}.agent", json.dumps(agent)]


def become(agent: Agent, channel: int) -> NoReturn:
    try:
        _serve(agent, Connection(channel))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _channel() -> int:
    if sys.platform != "win32":
        os.set_inheritable(channel := int(sys.argv[2]), False)
        return channel
    # Windows shares a socket only with a process whose id is known.
    print(os.getpid())
    os.dup2(2, 1)
    return socket.fromshare(sys.stdin.buffer.read()).detach()


def _serve(agent: Agent, channel: Connection) -> None:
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
            blameless = code in (TEMPORARY_FAILURE, KILLED)
            return {"error": f"the agent exited with code {code}", "blameless": blameless}
        output.seek(max(output.seek(0, os.SEEK_END) - OUTPUT_BYTES, 0))
        return {"printed": output.read().decode(errors="replace")}


if __name__ == "__main__":
    become(json.loads(sys.argv[1]), _channel())
