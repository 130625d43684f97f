"""What the runs of a sweep share, each from its own thread."""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from .display import Display
from .interrupt import Interrupt

T = TypeVar("T")


class Peers:
    def __init__(self) -> None:
        self.display, self.interrupt = Display(), Interrupt()
        self.opening = threading.Lock()
        """Held while a recipe opens its runs. Two that each had half of theirs could wait for each other for ever."""
        self._made: dict[Hashable, Any] = {}
        self._making = threading.RLock()
        self._changed = threading.Condition()
        self._stepping, self._waiting, self._round = 0, 0, 0

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        with self._making:
            if key not in self._made:
                self._made[key] = make()
            made: T = self._made[key]
            return made

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Makes the caller one of those whom `meet` waits for."""
        with self._changed:
            self._stepping += 1
        try:
            yield
        finally:
            with self._changed:
                self._stepping -= 1
                self._changed.notify_all()

    def meet(self, patience: float) -> None:
        """Wait up to `patience` seconds for the others to come too, so that the batches sent next share a pass.

        Runs that once fall out of step would otherwise stay so, each arriving while the others' pass is under way.
        """
        with self._changed:
            self._waiting, joined = self._waiting + 1, self._round
            self._changed.wait_for(lambda: self._round != joined or self._waiting >= self._stepping, patience)
            if self._round == joined:
                self._waiting, self._round = 0, joined + 1
                self._changed.notify_all()
