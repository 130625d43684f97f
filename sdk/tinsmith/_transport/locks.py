"""Replacements for `threading.Condition` and `Event` that are safe against Ctrl-C.

`threading.Condition` takes its lock in Python code, and so do `Event` and `Future`. An interrupt at that moment leaves
the lock held forever, and the thread that would wake the caller hangs on it. A `with` on a lock implemented in C has no
such gap.
"""

import _thread
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from ..systems.waiting import in_spells

if TYPE_CHECKING:  # The stubs call the class final, which it is not.
    from contextlib import nullcontext

    _RLock = nullcontext[None]
else:
    _RLock = _thread.RLock


class Monitor(_RLock):
    """A reentrant lock with a condition variable."""

    def __init__(self) -> None:
        self._sleepers: set[_thread.LockType] = set()

    def notify_all(self) -> None:
        """Call this with the lock held, and never where Ctrl-C can interrupt it."""
        while self._sleepers:
            self._sleepers.pop().release()

    def wait_for(self, condition: Callable[[], object], seconds: float | None = None) -> bool:
        """Call this without the lock. The condition may therefore be false again by the time this returns."""
        deadline = None if seconds is None else time.monotonic() + seconds
        while True:
            (sleeper := _thread.allocate_lock()).acquire()
            with self:
                if condition():
                    return True
                self._sleepers.add(sleeper)
            left = None if deadline is None else max(deadline - time.monotonic(), 0)
            if not in_spells(partial(_acquire, sleeper), left):
                with self:
                    self._sleepers.discard(sleeper)
                    return bool(condition())


def _acquire(lock: _thread.LockType, seconds: float | None) -> bool:
    return lock.acquire(timeout=-1 if seconds is None else seconds)


class Flag:
    """In place of `threading.Event`."""

    def __init__(self) -> None:
        self._monitor, self._set = Monitor(), False

    def set(self) -> None:
        with self._monitor:
            self._set = True
            self._monitor.notify_all()

    def is_set(self) -> bool:
        return self._set

    def wait(self, seconds: float | None = None) -> bool:
        return self._monitor.wait_for(self.is_set, seconds)
