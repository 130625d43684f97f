"""Every rank keeps a copy of each running sequence, so that an order to extend them holds only what is new.

This counts on the sampler: for as long as a sequence has the same `memo`, what lies before a span's start stays as it
was. A copy is freed with that `memo`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from ..attention.cached_attention import Span

NONE = -1
TOKENS, SLOTS, WINDOW_SLOTS = range(3)


class _Header(NamedTuple):
    sequence: int
    adapter: int
    kept: int
    """How many positions of the ranks' copy still hold. The order has those from here to `end`."""
    start: int
    end: int
    wanted: int
    window_start: int
    states: int


@dataclass
class _Sent:
    """Rank 0's handle for the ranks' copies of a sequence."""

    length: int = 0


@dataclass
class _Copy:
    table: np.ndarray = field(default_factory=lambda: np.empty((3, 0), np.int64))
    """The token, the slot and the window slot of each position, with room for more."""
    memo: dict[str, Any] = field(default_factory=dict)

    def grow(self, length: int) -> np.ndarray:
        """The table's first `length` positions."""
        if length > self.table.shape[1]:
            self.table = np.pad(self.table, ((0, 0), (0, 2 * length - self.table.shape[1])))
        return self.table[:, :length]


def describe_changes(
    spans: Sequence[Span], adapters: Sequence[int | None], name: Callable[[object], int]
) -> list[np.ndarray]:
    """The arrays of an order, which must then be sent. `name` gives an object's id among the ranks."""
    headers, tokens, slots, window_slots = [], [], [], []
    for span, adapter in zip(spans, adapters, strict=True):
        sent = span.memo.get("sent") or span.memo.setdefault("sent", _Sent())
        kept, end = min(sent.length, span.start), len(span.tokens)
        tokens.append(span.tokens[kept:])
        slots.append(span.slots[kept:])
        window_start = NONE
        if span.window_slots is not None:
            window_start = end - len(span.window_slots)
            window_slots.append(span.window_slots[max(0, kept - window_start) :])
        own = name(sent), NONE if adapter is None else adapter
        headers.append(_Header(*own, kept, span.start, end, span.wanted, window_start, len(span.states)))
        sent.length = end
    states = [state for span in spans for state in span.states]
    tables = (np.fromiter(chain.from_iterable(rows), np.int64) for rows in (headers, states))
    return [*tables, *(np.concatenate(parts or [np.arange(0)]) for parts in (tokens, slots, window_slots))]


def rebuild_spans(arrays: Sequence[np.ndarray], held: dict[int, Any]) -> list[Span]:
    """`held` has the rank's adapters and its copies of sequences, by their ids."""
    headers, states, tokens, slots, window_slots = arrays
    pairs = iter(states.reshape(-1, 2).tolist())
    spans, at, window_at = [], 0, 0
    for header in map(_Header._make, headers.reshape(-1, len(_Header._fields)).tolist()):
        copy = held.get(header.sequence) or held.setdefault(header.sequence, _Copy())
        table, new = copy.grow(header.end), slice(at, at := at + header.end - header.kept)
        table[TOKENS, header.kept :], table[SLOTS, header.kept :] = tokens[new], slots[new]
        span = Span(table[TOKENS], header.start, header.wanted, held.get(header.adapter), table[SLOTS], copy.memo)
        if header.window_start != NONE:
            first = max(header.kept, header.window_start)
            table[WINDOW_SLOTS, first:] = window_slots[window_at : (window_at := window_at + header.end - first)]
            span.window_slots = table[WINDOW_SLOTS, header.window_start :]
        span.states = [tuple(next(pairs)) for _ in range(header.states)]
        spans.append(span)
    return spans
