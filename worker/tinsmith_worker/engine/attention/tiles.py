"""Cuts the attention of a range of nodes into rectangles, most of which need no mask. No tensor code."""

from collections.abc import Iterator
from enum import IntEnum
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from .tree import Forest

TILE_QUERIES, TILE_KEYS = 1024, 8192


class Sees(IntEnum):
    """Which of a tile's keys each of its queries attends to."""

    NONE = 0
    SOME = 1
    ALL = 2
    EARLIER = 3
    """The queries are the keys, and each sees itself and those before it."""


class Tile(NamedTuple):
    queries: slice
    keys: slice
    sees: Sees


def tiles(forest: Forest, start: int, end: int, window: int | None) -> Iterator[Tile]:
    """Every pair in which a node of `start:end` attends to another lies in exactly one tile."""
    reach = window or end
    # Along a window's edge only some keys are seen, in a band as wide as the tile is high.
    rows = min(TILE_QUERIES, max(1, reach // 2, TILE_QUERIES // 8))
    branches = [start, *(block.start for block in forest.blocks if start < block.start < end), end]
    firsts = [first for branch in pairwise(branches) for first in range(*branch, rows)]
    for first, stop in pairwise([*firsts, end]):
        queries, depths = slice(first, stop), forest.positions[first:stop]
        chain = forest.subtree_ends[queries].min() >= stop and stop - first <= reach
        yield Tile(queries, queries, Sees.EARLIER if chain else Sees.SOME)
        positions, ends = forest.positions[:first], forest.subtree_ends[:first]
        sees = ((ends > first) & (positions > depths.min() - reach)).astype(np.int8)
        sees += (ends >= stop) & (positions > depths.max() - reach)
        for low, high in pairwise(np.flatnonzero(np.diff(sees, prepend=-1, append=-1)).tolist()):
            for key in range(low, high, TILE_KEYS) if sees[low] else ():
                yield Tile(queries, slice(key, min(key + TILE_KEYS, high)), Sees(sees[low]))
