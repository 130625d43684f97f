"""What sliding and recurrent layers keep beside the KV cache, and where a sequence can go on. No tensor code."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from ..attention.cached_attention import EMPTY_STATE, RESERVED_STATES, Span
from .growing import Growing
from .prefix_cache import SlotTable
from .side_pool import NONE, SidePool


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

    def make_room_for_each(self, slot_tables: Sequence[SlotTable], rows: int) -> bool:
        """Whether a pass of this many rows fits, in which each of these sequences decodes a token."""

    def reserve_each(self, slot_tables: Sequence[SlotTable], spans: Sequence[Span]) -> None:
        """`reserve` for decoding sequences, in a time that does not depend on their lengths."""

    def close(self, slot_table: SlotTable, filled: int) -> None:
        """Call this before the slot table itself is closed."""


class Windows:
    """A sequence pins the keys and values of its last `window` tokens, and lets go of them as it moves on."""

    def __init__(self, window: int, capacity: int, kv_capacity: int, pass_tokens: int) -> None:
        self.pool, self._window, self._pass_tokens = SidePool(capacity, kv_capacity), window, pass_tokens
        self._pinned: dict[SlotTable, Growing] = {}

    def lacking(self, length: int, running: int) -> int:
        return min(length, self._window + self._pass_tokens) + running - self.pool.available

    def exclusive(self, slot_table: SlotTable) -> int:
        return self.pool.exclusive(self._pinned[slot_table].values)

    def resumable(self, kv_slots: np.ndarray) -> np.ndarray:
        positions = np.arange(len(kv_slots))
        gaps = np.where(self.pool.of[kv_slots] == NONE, positions, -self._window)
        return np.asarray(positions - np.maximum.accumulate(gaps) >= self._window - 1)

    def make_room(self, slot_table: SlotTable, start: int, end: int) -> bool:
        seen = self.pool.of[slot_table.slots[max(0, start - self._window + 1) : start]]
        self.pool.pin(seen)
        self.close(slot_table, 0)
        self._pinned[slot_table] = Growing(seen)
        return end - start <= self.pool.available

    def reserve(self, slot_table: SlotTable, span: Span, keep_at: Iterable[int]) -> None:
        kv_slots = span.slots[span.start :]
        slots = self.pool.of[kv_slots]
        missing = slots == NONE
        self.pool.pin(slots[~missing])
        slots[missing] = self.pool.take(int(missing.sum()))
        self.pool.attach(slots[missing], kv_slots[missing])
        span.window_slots = self._pinned[slot_table].extend(slots)

    def make_room_for_each(self, slot_tables: Sequence[SlotTable], rows: int) -> bool:
        left = []
        for slot_table in slot_tables:
            pinned = self._pinned[slot_table]
            if len(pinned.values) == self._window:
                left.append(pinned.pop_first())
            elif len(pinned.values) > self._window:  # Its last span was a prefill.
                self.make_room(slot_table, len(slot_table), len(slot_table))
        # The samples of one prompt let go of the same slot.
        self.pool.unpin(*np.unique(np.array(left, dtype=np.int64), return_counts=True))
        return rows <= self.pool.available

    def reserve_each(self, slot_tables: Sequence[SlotTable], spans: Sequence[Span]) -> None:
        slots = self.pool.take(len(spans))
        self.pool.attach(slots, np.array([span.slots.item(-1) for span in spans], dtype=np.int64))
        for slot_table, span, slot in zip(slot_tables, spans, slots.tolist(), strict=True):
            span.window_slots = self._pinned[slot_table].append(slot)

    def close(self, slot_table: SlotTable, filled: int) -> None:
        if pinned := self._pinned.pop(slot_table, None):
            self.pool.unpin(pinned.values)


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

    def make_room_for_each(self, slot_tables: Sequence[SlotTable], rows: int) -> bool:
        return True

    def reserve_each(self, slot_tables: Sequence[SlotTable], spans: Sequence[Span]) -> None:
        for slot_table, span in zip(slot_tables, spans, strict=True):
            if (held := self._held[slot_table]).shared:
                self.reserve(slot_table, span, ())
            else:
                held.length += 1
                span.states = [(span.start, held.own), (held.length, held.own)]

    def close(self, slot_table: SlotTable, filled: int) -> None:
        if held := self._held.pop(slot_table, None):
            last = slot_table.slots[filled - 1 : filled]
            # `held.length` may count a row beyond a stop token, but such a row leaves the state alone.
            if filled and held.current == held.own and self.pool.of[last[0]] == NONE:
                self.pool.attach(np.array([held.own]), last)
            self.pool.unpin(np.array([held.own, *held.shared]))
