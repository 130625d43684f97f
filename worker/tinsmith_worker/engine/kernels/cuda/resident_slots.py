"""Each sequence's list of slots, kept on the device, so that a decode step sends only the slots that it adds."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ...attention.cached_attention import Span
from ...upload import upload

LEAST_ROOM = 1 << 20
SPARE_SLOTS = 256


@dataclass(slots=True)
class _Region:
    """A sequence's part of the buffer. It is kept in the sequence's `memo`, so it ends with the sequence's slots."""

    epoch: object
    origin: int
    """Where the slot of position 0 lies, or would lie if the window still reached it."""
    filled: int
    limit: int
    """The first position for which there is no room."""


class ResidentSlots:
    """Regions are cut from one buffer, one after the other. When it runs out, the running sequences move to a new one.

    A kernel finds a list at an offset from `anchor`, which may lead into any tensor. So a graph holds only the anchor's
    address, and stays valid when the buffer is replaced.
    """

    def __init__(self, name: str, device: torch.device) -> None:
        self._name = name
        self.anchor = self._buffer = torch.zeros(2, dtype=torch.int64, device=device)
        self._epoch, self._used = object(), len(self._buffer)

    def tables(self, spans: Sequence[Span], lists: Sequence[np.ndarray], rows: int) -> list[np.ndarray]:
        """The targets and lines of `span_tables`, for spans of one row. Each list has the slots of the last tokens."""
        regions = self._regions(spans, lists)
        for region in regions:
            region.filled += 1
        count, targets, lines = len(spans), np.full(rows, -1), np.tile([0, 1, -1, 0], (rows, 1))
        targets[:count] = [slots.item(-1) for slots in lists]
        places = np.array([region.origin + region.filled - 1 for region in regions])
        self._buffer.index_copy_(0, *upload([places, targets[:count]], self._buffer.device))
        earlier = np.array([len(slots) - 1 for slots in lists])
        distance = (self._buffer.data_ptr() - self.anchor.data_ptr()) // self.anchor.itemsize
        lines[:, 0], lines[:count, 2], lines[:count, 3] = np.arange(rows), earlier, distance + places - earlier
        return [targets, lines]

    def _regions(self, spans: Sequence[Span], lists: Sequence[np.ndarray]) -> list[_Region]:
        """Regions that hold all of each list but its last slot, and have room for that."""
        name, epoch = self._name, self._epoch
        missing = [
            index
            for index, span in enumerate(spans)
            if not ((own := span.memo.get(name)) and own.epoch is epoch and span.start == own.filled < own.limit)
        ]
        if self._used + sum(_room(lists[index]) for index in missing) > len(self._buffer):
            self._replace_buffer(max(LEAST_ROOM, 2 * sum(map(_room, lists))))
            missing = list(range(len(spans)))
        for index in missing:
            span, slots = spans[index], lists[index]
            upload([slots], self._buffer.device, self._buffer[self._used :])
            gone = span.start + 1 - len(slots)
            span.memo[name] = _Region(self._epoch, self._used - gone, span.start, gone + _room(slots))
            self._used += _room(slots)
        return [span.memo[name] for span in spans]

    def _replace_buffer(self, room: int) -> None:
        # Steps that still read the old buffer are safe: its memory goes only to work that is queued behind them.
        self._buffer, self._epoch, self._used = self.anchor, object(), len(self.anchor)
        self._buffer, self._used = self.anchor.new_empty(room), 0


def _room(slots: np.ndarray) -> int:
    """The spare room is in proportion to the list, so that sending it anew costs each step a constant on average."""
    return len(slots) + len(slots) // 4 + SPARE_SLOTS
