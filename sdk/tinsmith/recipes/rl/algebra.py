"""Whether two pieces of LaTeX are equal, by math-verify, in processes of its own.

math-verify's own timeouts are signal handlers, which need the main thread and do not limit memory. So each process is
limited instead: by the kernel on Linux, and elsewhere by a thread that watches it. The processes start as scripts,
since fork is unsafe with gRPC and spawn would run the user's script again.
"""

import json
import queue
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from importlib.util import find_spec

from ...extras import require_extra
from ...systems import IS_LINUX
from ...systems.children import APART, job_object
from . import algebra_script

_POLL_SECONDS = 0.02
_MODULES = ["math_verify"] if IS_LINUX else ["math_verify", "psutil"]


def has_algebra() -> bool:
    return all(map(find_spec, _MODULES))


def require_algebra(purpose: str = "comparing formulas") -> None:
    require_extra("math", purpose, _MODULES)


class _Checker:
    """One math-verify process. It exits when stdin closes, so it outlives a killed parent by one comparison at most."""

    def __init__(self) -> None:
        require_algebra()
        command, pipe, held = [sys.executable, "-P", algebra_script.__file__], subprocess.PIPE, ExitStack()
        self.stop = weakref.finalize(self, held.close)
        self.process = held.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe, **APART))
        held.callback(self.process.kill)
        if not (pid := self._read()):
            raise RuntimeError("math-verify did not start; its error is printed above")
        self._pid = int(pid)
        if sys.platform == "win32":
            held.enter_context(job_object(self._pid))

    def compare(self, said: str, expected: str) -> bool:
        assert self.process.stdin
        with nullcontext() if IS_LINUX else _watched(self._pid):
            self.process.stdin.write(json.dumps([said, expected]).encode() + b"\n")
            self.process.stdin.flush()
            verdict = self._read()
        if not verdict:
            self.stop()
        return verdict == b"True"

    def _read(self) -> bytes:
        assert self.process.stdout
        return bytes(self.process.stdout.readline().strip())


# The queue is LIFO, so a new process starts only when all existing ones are busy.
_idle = queue.LifoQueue[_Checker | None]()
for _ in range(4):
    _idle.put(None)


def equivalent(said: str, expected: str) -> bool:
    """False also where either cannot be read, or the comparison runs out of time or memory."""
    checker, kept = _idle.get(), None
    try:
        if checker is None or checker.process.poll() is not None:
            checker = _Checker()
        verdict = checker.compare(said, expected)
        # An interrupted checker is not kept, since its verdict would go to the next caller.
        kept = checker
        return verdict
    finally:
        _idle.put(kept)


@contextmanager
def _watched(pid: int) -> Iterator[None]:
    """Kills the process if it passes a limit. macOS has no working RLIMIT_AS, and Windows has no ITIMER_PROF either."""
    import psutil

    process, done = psutil.Process(pid), threading.Event()
    deadline = sum(process.cpu_times()[:2]) + algebra_script.SECONDS

    def watch() -> None:
        with suppress(psutil.Error):
            while not done.wait(_POLL_SECONDS):
                if sum(process.cpu_times()[:2]) > deadline or process.memory_info().rss > algebra_script.BYTES:
                    process.kill()

    (watcher := threading.Thread(target=watch, name="algebra", daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
