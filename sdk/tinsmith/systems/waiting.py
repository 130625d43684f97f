"""Waits that Ctrl-C can end.

On Windows a signal does not wake a thread that waits for a lock, and so neither for a queue or a future. The handler
runs only once the wait is over, so the main thread waits there in short spells.
"""

import concurrent.futures
import math
import sys
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")

SPELL_SECONDS = 0.1


def in_spells(wait: Callable[[float | None], bool], seconds: float | None = None) -> bool:
    """The same as `wait(seconds)`, which says whether it ended before its timeout. None is no limit."""
    if sys.platform != "win32" or threading.current_thread() is not threading.main_thread():
        return wait(seconds)
    deadline = math.inf if seconds is None else time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > SPELL_SECONDS:
        if wait(SPELL_SECONDS):
            return True
    return wait(max(left, 0))


def all_done(futures: Collection[Future[Any]], seconds: float | None = None) -> bool:
    """Wait for the futures, and say whether they ended in time."""
    return in_spells(lambda spell: not concurrent.futures.wait(futures, spell).not_done, seconds)


def result_of(future: Future[T]) -> T:
    def wait(seconds: float | None) -> bool:
        with suppress(TimeoutError):
            future.exception(seconds)
        return future.done()

    in_spells(wait)
    return future.result()
