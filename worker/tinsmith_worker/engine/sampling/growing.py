"""An array that grows at its end in constant time. No tensor code."""

import numpy as np


class Growing:
    """`values` is a view of a larger buffer. Growth never changes an earlier view, or the array that it began as."""

    __slots__ = ("_buffer", "_end", "_room", "_start", "values")

    def __init__(self, values: np.ndarray) -> None:
        self.values = self._buffer = values
        self._start, self._end, self._room = 0, len(values), len(values)

    def append(self, value: int) -> np.ndarray:
        if self._end == self._room:
            self._move(1)
        self._buffer[self._end] = value
        self._end += 1
        self.values = self._buffer[self._start : self._end]
        return self.values

    def extend(self, more: np.ndarray) -> np.ndarray:
        if self._end + len(more) > self._room:
            self._move(len(more))
        self._buffer[self._end : self._end + len(more)] = more
        self._end += len(more)
        self.values = self._buffer[self._start : self._end]
        return self.values

    def pop_first(self) -> int:
        first: int = self._buffer.item(self._start)
        self._start += 1
        self.values = self._buffer[self._start : self._end]
        return first

    def _move(self, more: int) -> None:
        self._start, self._end, self._room = 0, len(self.values), 2 * (len(self.values) + more)
        self._buffer = np.empty(self._room, dtype=np.int64)
        self._buffer[: self._end] = self.values
