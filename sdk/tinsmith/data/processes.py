"""Runs work in parallel in fresh Python subprocesses.

`multiprocessing` would fork beside gRPC's threads, or else run the user's script again in each process.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, suppress
from typing import IO, Any, TypeVar

from ..errors import TinsmithError
from ..systems.children import APART

T = TypeVar("T")
R = TypeVar("R")

MOST = 4
"""The most processes to start. Each takes about 60 MB."""


def cores() -> int:
    if sys.platform == "win32":  # It has no `pread`, so processes that share a file would move each other's position.
        return 1
    if sys.platform == "linux":
        return min(len(os.sched_getaffinity(0)), MOST)
    return min(os.cpu_count() or 1, MOST)


def in_processes(work: Callable[[T], R], items: Sequence[T], count: int, file: int) -> Generator[R, None, None]:
    """Map `work` over `items` in `count` processes, in order. All is pickled; the descriptor `file` is inherited."""
    with ExitStack() as stack:
        processes = [_start(stack, file) for _ in range(count)]
        try:
            for first, process in enumerate(processes):
                _send(process.stdin, (work, items[first::count]))
            for place in range(len(items)):
                yield pickle.load(processes[place % count].stdout)
        except (EOFError, pickle.UnpicklingError, BrokenPipeError):
            raise TinsmithError("a process that was checking rows has ended; the machine may lack memory") from None


def _start(stack: ExitStack, file: int) -> Any:
    # A fixed hash seed makes `hash()` agree across children.
    process = subprocess.Popen(
        [sys.executable, "-P", "-c", f"from {__name__} import _serve; _serve()"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        pass_fds=[file],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONHASHSEED": "0"},
        **APART,
    )
    stack.enter_context(process)
    stack.callback(process.kill)
    return process


def _send(pipe: IO[bytes], value: object) -> None:
    pickle.dump(value, pipe, pickle.HIGHEST_PROTOCOL)
    pipe.flush()


def _serve() -> None:
    with suppress(BrokenPipeError, EOFError):
        work, items = pickle.load(sys.stdin.buffer)
        for item in items:
            _send(sys.stdout.buffer, work(item))
    os._exit(0)  # Python would complain of a closed pipe as it leaves.
