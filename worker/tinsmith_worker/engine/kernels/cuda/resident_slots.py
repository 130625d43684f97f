"""Each sequence's list of slots, kept on the device, so that a decode step sends only the slots that it adds."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...attention.cached_attention import Span
from ...upload import overwrite

LEAST_ROOM = 1 << 20
SPARE_SLOTS = 256
UNUSED = 0
"""The place in the buffer to which padding rows write."""


@dataclass(slots=True)
class _Region:
    """A sequence's part of the buffer. It is kept in the sequence's `memo`, so it ends with the sequence's slots."""

    epoch: object
    """Stands for the buffer, without keeping it alive."""
    origin: int
    """Where the slot of position 0 lies, or would lie if the window still reached it."""
    filled: int
    limit: int
    """The first position for which there is no room."""


class Rows:
    """The rows that some spans add to a step."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self.spans, self.ends = spans, np.array([len(span.tokens) for span in spans])
        self.counts = self.ends - [span.start for span in spans]
        self.count = int(self.counts.sum())
        self.owners = np.arange(len(spans)).repeat(self.counts)
        """The index of each row's span."""
        self.positions = np.arange(self.count) + (self.ends - self.counts.cumsum())[self.owners]

    def take(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        """The rows' values, from an array for each span that ends with them."""
        if self.count == len(arrays):
            return np.array([array.item(-1) for array in arrays])
        return np.concatenate([array[-count:] for array, count in zip(arrays, self.counts.tolist(), strict=True)])


class ResidentSlots:
    """Regions are cut from one buffer, one after the other. When it runs out, the running sequences move to a new one.

    A kernel finds a list at an offset from `anchor`, which may lead into any tensor. So a graph holds only the anchor's
    address, and stays valid when the buffer is replaced.
    """

    def __init__(self, name: str, device: torch.device) -> None:
        self._name = name
        self.anchor = self._buffer = torch.zeros(2, dtype=torch.int64, device=device)
        self._epoch, self._used = object(), len(self._buffer)

    def tables(self, rows: Rows, lists: Sequence[np.ndarray], size: int) -> list[np.ndarray]:
        """Targets and lines as in `span_tables`, with a line for each of `size` rows, and the places for `store`.

        Each span's list has the slots of its last tokens. Padding rows write no slot and, at position -1, read none.
        """
        origins, gone = self._origins(rows, lists)[rows.owners], (rows.ends - list(map(len, lists)))[rows.owners]
        distance = (self._buffer.data_ptr() - self.anchor.data_ptr()) // self.anchor.itemsize
        targets, lines, places = np.full(size, -1), np.full((size, 4), (0, 1, -1, 0)), np.full(size, UNUSED)
        targets[: rows.count], places[: rows.count] = rows.take(lists), origins + rows.positions
        lines[:, 0] = np.arange(size)
        lines[: rows.count, 2], lines[: rows.count, 3] = rows.positions - gone, distance + origins + gone
        return [targets, lines, places]

    def store(self, targets: Tensor, places: Tensor) -> None:
        """Add the new slots to the lists, once the tables are on the device."""
        self._buffer.index_copy_(0, places, targets)

    def _origins(self, rows: Rows, lists: Sequence[np.ndarray]) -> np.ndarray:
        """Give each span a region that holds its earlier slots and has room for the new ones."""
        name, epoch, origins, missing = self._name, self._epoch, [], []
        for span, end in zip(rows.spans, rows.ends.tolist(), strict=True):
            region = span.memo.get(name)
            if region and region.epoch is epoch and region.filled == span.start and end <= region.limit:
                region.filled = end
                origins.append(region.origin)
            else:
                missing.append(len(origins))
                origins.append(0)
        if self._used + sum(_room(lists[index]) for index in missing) > len(self._buffer):
            self._replace_buffer(max(LEAST_ROOM, 2 * sum(map(_room, lists))))
            missing = list(range(len(lists)))
        for index in missing:
            span, slots = rows.spans[index], lists[index]
            overwrite(self._buffer[self._used :], [slots])
            gone = len(span.tokens) - len(slots)
            origins[index] = self._used - gone
            span.memo[name] = _Region(self._epoch, origins[index], len(span.tokens), gone + _room(slots))
            self._used += _room(slots)
        return np.array(origins)

    def _replace_buffer(self, room: int) -> None:
        # Steps that still read the old buffer are safe: its memory goes only to work that is queued behind them.
        self._buffer, self._epoch, self._used = self.anchor, object(), len(self.anchor)
        self._buffer = self.anchor.new_empty(self._used + room)


def _room(slots: np.ndarray) -> int:
    """The spare room is in proportion to the list, so that sending it anew costs each step a constant on average."""
    return len(slots) + len(slots) // 4 + SPARE_SLOTS
