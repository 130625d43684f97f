"""Background threads that are used again, since starting one costs as much as encoding a call.

They are daemons, unlike those of `concurrent.futures`, so a call that waits for ever does not hold up the exit.
"""

import os
import queue
import threading
from collections.abc import Callable

LINGER_SECONDS = 10

Inbox = queue.SimpleQueue[Callable[[], object]]

_idle: list[Inbox] = []
"""Whoever takes an inbox from here owns it. Each list operation is atomic."""

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


def in_background(work: Callable[[], object]) -> None:
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = Inbox()
        threading.Thread(target=_serve, args=(inbox,), name="tinsmith", daemon=True).start()
    inbox.put(work)


def _serve(inbox: Inbox) -> None:
    while True:
        try:
            work = inbox.get(timeout=LINGER_SECONDS)
        except queue.Empty:
            try:
                _idle.remove(inbox)
            except ValueError:  # Taken just now, so work is on its way.
                continue
            return
        work()
        del work  # It would keep its client alive.
        _idle.append(inbox)
