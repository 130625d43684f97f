"""Turns a first Ctrl-C or SIGTERM into a request to save and stop."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


class Interrupt:
    requested = False

    @contextmanager
    def catching(self) -> Iterator[None]:
        """Does nothing outside the main thread, which alone gets signals."""
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    stack.callback(signal.signal, number, signal.signal(number, self._request))
            yield

    def _request(self, *_: object) -> None:
        if self.requested:
            raise KeyboardInterrupt
        self.requested = True
        os.write(2, b"\nsaving after this step; Ctrl-C again leaves at once\n")
