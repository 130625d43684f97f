"""Slots for what only some tokens keep: a sliding layer's keys and values, or a recurrent state. No tensor code."""

import numpy as np

NONE = -1


class SidePool:
    """A slot may be attached to a slot of the KV cache, and then belongs to the same prefix.

    A slot that nobody pins stays attached until it is needed, least recently used first.
    """

    def __init__(self, capacity: int, kv_capacity: int, first: int = 0) -> None:
        """The slots are numbered from `first`."""
        self.available = capacity
        """Slots that are not pinned."""
        self.of = np.full(kv_capacity, NONE)
        """The slot that is attached to each KV slot."""
        self._owners = np.full(first + capacity, NONE)
        self._pins, self._last_used = np.zeros((2, first + capacity), dtype=np.int64)
        self._free, self._clock = list(range(first + capacity - 1, first - 1, -1)), 0

    def take(self, count: int) -> np.ndarray:
        """New slots, each pinned once. That many must be available."""
        if count > len(self._free):
            # Evict more than is needed, since finding the oldest takes time in proportion to the capacity.
            idle = np.flatnonzero((self._owners != NONE) & (self._pins == 0))
            oldest = np.argsort(self._last_used[idle], kind="stable")
            self.detach(self._owners[idle[oldest[: count - len(self._free) + len(self._owners) // 16]]])
        slots = np.array([self._free.pop() for _ in range(count)], dtype=np.int64)
        self.pin(slots)
        return slots

    def attach(self, slots: np.ndarray, kv_slots: np.ndarray) -> None:
        """Neither side may be attached already."""
        self.of[kv_slots], self._owners[slots] = slots, kv_slots

    def detach(self, kv_slots: np.ndarray) -> None:
        slots = self.of[kv_slots]
        slots = slots[slots != NONE]
        self.of[kv_slots], self._owners[slots] = NONE, NONE
        self._free += slots[self._pins[slots] == 0].tolist()

    def move(self, old_kv_slots: np.ndarray, new_kv_slots: np.ndarray) -> None:
        """Hand slots over to other KV slots of the same tokens, where those have none."""
        moving = (self.of[old_kv_slots] != NONE) & (self.of[new_kv_slots] == NONE)
        self.attach(self.of[old_kv_slots[moving]], new_kv_slots[moving])
        self.of[old_kv_slots[moving]] = NONE

    def pin(self, slots: np.ndarray) -> None:
        self.available -= int(np.count_nonzero(self._pins[slots] == 0))
        self._pins[slots] += 1

    def unpin(self, slots: np.ndarray, times: np.ndarray | int = 1) -> None:
        """The slots must differ."""
        self._clock += 1
        self._pins[slots] -= times
        idle = slots[self._pins[slots] == 0]
        self._last_used[idle] = self._clock
        self.available += len(idle)
        self._free += idle[self._owners[idle] == NONE].tolist()

    def exclusive(self, slots: np.ndarray) -> int:
        """How many of these slots unpinning would make available."""
        return int(np.count_nonzero(self._pins[slots] == 1))
