"""A pool of background threads, since starting a thread costs as much as encoding a call.

They are daemons, unlike those of `concurrent.futures`, so a call that waits forever does not hold up the exit.

Ctrl-C can interrupt the main thread between any two steps. So the main thread either changes shared state in one atomic
step, or leaves the change to a background thread.
"""

import _thread
import os
import queue
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any, TypeVar

from ..systems.waiting import in_spells

T = TypeVar("T")

LINGER_SECONDS = 10

Inbox = queue.SimpleQueue[Callable[[], object]]

_idle: list[Inbox] = []
"""The inboxes of idle threads. Whoever pops one owns it; list operations are atomic, so there is no lock."""

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


def in_background(work: Callable[[], object]) -> None:
    try:
        inbox = _idle.pop()
    except IndexError:
        _thread.start_new_thread(_launch, (inbox := Inbox(),))
    inbox.put(work)


def shielded(work: Callable[[], T], seconds: float | None = None) -> T:
    """Run `work` where Ctrl-C cannot interrupt it, and wait for its result.

    From the main thread, `work` goes to a background thread. Ctrl-C, or a `TimeoutError` after `seconds`, then ends
    only the wait, and the work runs to its end.
    """
    if _thread.get_ident() != threading.main_thread().ident or sys.is_finalizing():
        return work()
    ended: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
    received = []

    def receive(timeout: float | None) -> bool:
        with suppress(queue.Empty):
            received.append(ended.get(timeout=timeout))
        return bool(received)

    def run() -> None:
        try:
            ended.put((work(), None))
        except BaseException as error:
            ended.put((None, error))

    try:
        in_background(run)
    except RuntimeError:  # No thread starts while the program ends.
        return work()
    if not in_spells(receive, seconds):
        raise TimeoutError
    value, error = received.pop()
    if error is None:
        return value  # type: ignore[no-any-return]
    try:
        raise error
    finally:
        del error  # Its traceback refers to this frame, which would make a reference cycle.


class Shift:
    """A loop that runs on one thread at a time, and only while there is work. Use it under its owner's lock."""

    def __init__(self, lock: AbstractContextManager[Any]) -> None:
        self._lock = lock
        self._ticket: object | None = None

    @property
    def running(self) -> bool:
        return self._ticket is not None

    def start(self, loop: Callable[[], None]) -> None:
        """Start `loop` unless it is running. Call this before queueing the work.

        If this call is interrupted, the new thread finds that its ticket was not stored, and does nothing.
        """
        if self._ticket is None:
            in_background(partial(self._run, loop, ticket := object()))
            self._ticket = ticket

    def end(self) -> None:
        """The loop calls this when it has run out of work."""
        self._ticket = None

    def _run(self, loop: Callable[[], None], ticket: object) -> None:
        with self._lock:
            if ticket is not self._ticket:
                return
        loop()


def _launch(inbox: Inbox) -> None:
    """Runs on a raw `_thread`, since `Thread.start` waits on an `Event`, which an interrupt can leave locked."""
    try:
        threading.Thread(target=_serve, args=(inbox,), name="tinsmith", daemon=True).start()
    except RuntimeError:  # The program has begun to end, and is about to wait for this work.
        _serve(inbox)


def _serve(inbox: Inbox) -> None:
    while True:
        try:
            work = inbox.get(timeout=LINGER_SECONDS)
        except queue.Empty:
            try:
                _idle.remove(inbox)
            except ValueError:  # Another thread has just taken this inbox, so work is on its way.
                continue
            return
        work()
        del work  # The reference would keep the work's client alive.
        _idle.append(inbox)
