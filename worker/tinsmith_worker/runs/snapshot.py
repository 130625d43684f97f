"""A state on its way to storage, while its run goes on."""

import threading
from collections.abc import Iterator
from itertools import islice

import torch

from .run_state import RunState


class Snapshot:
    """Shares the run's tensors, and moves to a copy in host memory only if the run steps before it is stored."""

    def __init__(self, position: int, state: RunState) -> None:
        self.position, self._state = position, state
        self.shared = True
        self._lock = threading.Lock()
        self._pieces: Iterator[bytes | memoryview] = iter(())
        self._sent = 0

    def detach(self) -> None:
        """Once this returns, the run may overwrite its tensors. A stream that has begun goes on from the copy."""
        with self._lock:
            if self.shared:
                self._state, self.shared = self._state.copy_to(torch.device("cpu")), False
                self._pieces = islice(self._state.stream(), self._sent, None)

    def stream(self) -> Iterator[bytes]:
        """One stream at a time."""
        with self._lock:
            self._pieces, self._sent = iter(self._state.stream()), 0
        yield from iter(self._next_piece, None)

    def _next_piece(self) -> bytes | None:
        with self._lock:
            self._sent += 1
            piece = next(self._pieces, None)
            # A view would still be read after the lock is released.
            return None if piece is None else bytes(piece)
