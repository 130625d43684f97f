"""What sliding and recurrent layers keep beside the KV cache, and where a sequence can go on. No tensor code."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from ..attention.cached_attention import EMPTY_STATE, RESERVED_STATES, Span
from .prefix_cache import SlotTable
from .side_pool import NONE, SidePool

NO_SLOTS = np.arange(0)


class SideCache(Protocol):
    pool: SidePool

    def lacking(self, length: int, running: int) -> int:
        """How many slots are missing to admit a sequence of this length beside the running ones."""

    def exclusive(self, slot_table: SlotTable) -> int:
        """How many slots closing this slot table would make available."""

    def resumable(self, kv_slots: np.ndarray) -> np.ndarray:
        """For each token of a cached prefix, whether a sequence could go on after it."""

    def make_room(self, slot_table: SlotTable, start: int, end: int) -> bool:
        """Whether these tokens can be computed next."""

    def reserve(self, slot_table: SlotTable, span: Span, keep_at: Iterable[int]) -> None:
        """Give the span its slots. `keep_at` has the lengths from which later sequences are likely to go on."""

    def close(self, slot_table: SlotTable, filled: int) -> None:
        """Call this before the slot table itself is closed."""


class Windows:
    """A sequence pins the keys and values of its last `window` tokens, and lets go of them as it moves on."""

    def __init__(self, window: int, capacity: int, kv_capacity: int, pass_tokens: int) -> None:
        self.pool, self._window, self._pass_tokens = SidePool(capacity, kv_capacity), window, pass_tokens
        self._pinned: dict[SlotTable, np.ndarray] = {}

    def lacking(self, length: int, running: int) -> int:
        return min(length, self._window + self._pass_tokens) + running - self.pool.available

    def exclusive(self, slot_table: SlotTable) -> int:
        return self.pool.exclusive(self._pinned[slot_table])

    def resumable(self, kv_slots: np.ndarray) -> np.ndarray:
        positions = np.arange(len(kv_slots))
        gaps = np.where(self.pool.of[kv_slots] == NONE, positions, -self._window)
        return np.asarray(positions - np.maximum.accumulate(gaps) >= self._window - 1)

    def make_room(self, slot_table: SlotTable, start: int, end: int) -> bool:
        seen = self.pool.of[slot_table.slots[max(0, start - self._window + 1) : start]]
        self.pool.pin(seen)
        self.pool.unpin(self._pinned.get(slot_table, NO_SLOTS))
        self._pinned[slot_table] = seen
        return end - start <= self.pool.available

    def reserve(self, slot_table: SlotTable, span: Span, keep_at: Iterable[int]) -> None:
        kv_slots = span.slots[span.start :]
        slots = self.pool.of[kv_slots]
        missing = slots == NONE
        self.pool.pin(slots[~missing])
        slots[missing] = self.pool.take(int(missing.sum()))
        self.pool.attach(slots[missing], kv_slots[missing])
        span.window_slots = self._pinned[slot_table] = np.concatenate([self._pinned[slot_table], slots])

    def close(self, slot_table: SlotTable, filled: int) -> None:
        self.pool.unpin(self._pinned.pop(slot_table, NO_SLOTS))


@dataclass
class _Held:
    own: int
    """The slot that the sequence advances in place."""
    length: int = 0
    current: int = EMPTY_STATE
    """The slot that has the state after `length` tokens."""
    shared: tuple[int, ...] = ()
    """The cached states that its last span read or wrote."""


class States:
    """Each running sequence has a state of its own. A cached state is attached to its last token's KV slot."""

    def __init__(self, capacity: int, kv_capacity: int) -> None:
        self.pool = SidePool(capacity, kv_capacity, first=RESERVED_STATES)
        self._held: dict[SlotTable, _Held] = {}

    def lacking(self, length: int, running: int) -> int:
        return 2 - self.pool.available  # Its own state, and the cached one that it starts from.

    def exclusive(self, slot_table: SlotTable) -> int:
        return 1

    def resumable(self, kv_slots: np.ndarray) -> np.ndarray:
        return np.asarray(self.pool.of[kv_slots] != NONE)

    def make_room(self, slot_table: SlotTable, start: int, end: int) -> bool:
        return True

    def reserve(self, slot_table: SlotTable, span: Span, keep_at: Iterable[int]) -> None:
        pool, held, end = self.pool, self._held.get(slot_table), len(span.tokens)
        if held and held.length == span.start:
            source = held.current
        else:
            source = int(pool.of[span.slots[span.start - 1]]) if span.start else EMPTY_STATE
        shared = [] if source == EMPTY_STATE or (held and source == held.own) else [source]
        if shared:
            pool.pin(np.array(shared))
        if held is None:
            held = self._held[slot_table] = _Held(int(pool.take(1)[0]))
        elif held.shared:
            pool.unpin(np.array(held.shared))
        span.states = [(span.start, source)]
        for length in sorted(set(keep_at)):
            if span.start < length <= end and pool.available and pool.of[span.slots[length - 1]] == NONE:
                pool.attach(slot := pool.take(1), span.slots[length - 1 : length])
                shared.append(int(slot[0]))
                span.states.append((length, shared[-1]))
        if span.states[-1][0] < end:
            span.states.append((end, held.own))
        (held.length, held.current), held.shared = span.states[-1], tuple(shared)

    def close(self, slot_table: SlotTable, filled: int) -> None:
        if held := self._held.pop(slot_table, None):
            last = slot_table.slots[filled - 1 : filled]
            if (held.length, held.current) == (filled, held.own) and self.pool.of[last[0]] == NONE:
                self.pool.attach(np.array([held.own]), last)
            self.pool.unpin(np.array([held.own, *held.shared]))
