"""The child processes. One reads the tokenizer, which takes a second, and then forks another for each grammar.

A grammar's process receives its kind and text, and replies None. Each later message lists the samples that have ended,
and those that need a mask, each with its new token or, at first, its stop tokens. The reply has a mask for each, or the
cause of its failure. A string in place of a whole reply is the cause of the process's end.
"""

import multiprocessing
import os
import resource
import signal
import sys
from collections.abc import Collection
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import recv_handle
from pathlib import Path

from .masks import Progress, Vocabulary

CPU_SECONDS = 2
"""For compiling a grammar, and for any one mask."""
MEMORY_BYTES = 512 << 20

_CAUSES: dict[int | None, str] = {
    -signal.SIGPROF: f"it takes over {CPU_SECONDS} seconds to compile or to match",
    -signal.SIGSEGV: "it is nested too deeply",
    -signal.SIGABRT: f"it takes over {MEMORY_BYTES >> 20} MiB of memory",
}


def fork_on_demand(worker: Connection) -> None:
    """Start a process on each connection that the worker hands over, and tell the worker why one ends."""
    try:
        vocabulary = Vocabulary(*worker.recv())
    except ValueError as error:
        worker.send(str(error))
        return
    worker.send(None)
    children: dict[int, tuple[BaseProcess, Connection]] = {}
    while True:
        for ready in wait([worker, *children]):
            if isinstance(ready, int):
                _report_end(*children.pop(ready))
            else:
                own, others = Connection(recv_handle(worker)), [worker, *(each for _, each in children.values())]
                child = multiprocessing.get_context("fork").Process(
                    target=_serve, args=(vocabulary, own, others), daemon=True
                )
                child.start()
                children[child.sentinel] = child, own


def _report_end(child: BaseProcess, connection: Connection) -> None:
    child.join()
    with connection, suppress(OSError):
        os.set_blocking(connection.fileno(), False)
        connection.send(_CAUSES.get(child.exitcode, f"its process ended with status {child.exitcode}"))
    child.close()


def _serve(vocabulary: Vocabulary, worker: Connection, inherited: list[Connection]) -> None:
    for connection in inherited:
        connection.close()
    _limit_memory()
    with suppress(EOFError, ConnectionError):
        kind, text = worker.recv()
        _restart_clock()
        try:
            start = vocabulary.compile(kind, text)
        except ValueError as error:
            worker.send(str(error))
            return
        worker.send(None)
        samples: dict[int, Progress] = {}

        def mask(sample: int, step: int | Collection[int]) -> bytes | str:
            _restart_clock()
            if not isinstance(step, int):
                samples[sample] = Progress(vocabulary, start, step)
            try:
                return samples[sample].mask_after(step if isinstance(step, int) else None)
            except ValueError as error:
                return str(error)

        while True:
            ended, steps = worker.recv()
            for sample in ended:
                del samples[sample]
            worker.send([mask(*step) for step in steps])


def _restart_clock() -> None:
    """SIGPROF has no handler, so it ends the process even inside native code."""
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)


def _limit_memory() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":
        in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (in_use + MEMORY_BYTES,) * 2)


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        fork_on_demand(Connection(int(sys.argv[1])))
