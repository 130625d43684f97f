"""Cuts a pass into segments, each of which continues one recurrent state. No tensor code."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ..attention.cached_attention import DISCARDED_STATE, EMPTY_STATE, RESERVED_STATES, Span
from ..attention.tree import Forest


class Segment(NamedTuple):
    """Consecutive rows that start from the state in slot `source`, and leave theirs in slot `target`."""

    start: int
    rows: int
    source: int
    target: int


def forest_segments(forest: Forest, bounds: Sequence[int] = ()) -> list[Segment]:
    """A tree is cut at each fork, whose state gets a slot from which all its branches start, and at `bounds`."""
    positions, ends = forest.positions, forest.subtree_ends
    # In depth-first order, a node's only child follows it, lies one deeper, and has the same last descendant.
    cuts = np.flatnonzero((np.diff(positions) != 1) | (np.diff(ends) != 0)) + 1
    segments: list[Segment] = []
    slot_before, forks = {0: EMPTY_STATE}, 0
    for start, end in pairwise(sorted({0, *cuts.tolist(), *bounds, len(positions)})):
        target = DISCARDED_STATE
        if ends[start] > end:
            target = slot_before[int(positions[end - 1]) + 1] = RESERVED_STATES + forks
            forks += 1
        segments.append(Segment(start, end - start, slot_before[int(positions[start])], target))
    return segments


def span_segments(spans: Sequence[Span]) -> list[Segment]:
    segments, row = [], 0
    for span in spans:
        states = span.states or [(span.start, EMPTY_STATE), (len(span.tokens), DISCARDED_STATE)]
        for (start, source), (end, target) in pairwise(states):
            segments.append(Segment(row, end - start, source, target))
            row += end - start
    return segments


def waves(segments: Iterable[Segment]) -> list[list[Segment]]:
    """Group the segments so that each reads only states that earlier groups, or earlier passes, have written."""
    grouped: list[list[Segment]] = []
    ready: dict[int, int] = {}
    for segment in segments:
        if (depth := ready.get(segment.source, 0)) == len(grouped):
            grouped.append([])
        grouped[depth].append(segment)
        ready[segment.target] = depth + 1
    return grouped


def slot_count(segments: Iterable[Segment]) -> int:
    return max(RESERVED_STATES, *(max(segment.source, segment.target) + 1 for segment in segments))
