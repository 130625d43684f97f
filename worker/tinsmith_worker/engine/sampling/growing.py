"""An array that grows at its end in constant time. No tensor code."""

import numpy as np


class Growing:
    """`values` is a view of a larger buffer. Growth never changes an earlier view, or the array that it began as."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = self._buffer = values

    def append(self, value: int) -> np.ndarray:
        if (length := len(self.values)) == len(self._buffer):
            self._move(length + 1)
        self._buffer[length] = value
        self.values = self._buffer[: length + 1]
        return self.values

    def extend(self, more: np.ndarray) -> np.ndarray:
        if (length := len(self.values) + len(more)) > len(self._buffer):
            self._move(length)
        self._buffer[len(self.values) : length] = more
        self.values = self._buffer[:length]
        return self.values

    def pop_first(self) -> int:
        first: int = self.values.item(0)
        self.values, self._buffer = self.values[1:], self._buffer[1:]
        return first

    def _move(self, length: int) -> None:
        self._buffer = np.empty(2 * length, dtype=np.int64)
        self._buffer[: len(self.values)] = self.values
