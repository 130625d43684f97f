"""Packs sequences into prefix trees, so that a shared prefix is computed once. No tensor code."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np


def common_prefix(a: np.ndarray, b: np.ndarray) -> int:
    shorter = min(len(a), len(b))
    differences = np.flatnonzero(a[:shorter] != b[:shorter])
    return int(differences[0]) if len(differences) else shorter


def depth_first(sequences: Sequence[np.ndarray]) -> Iterator[tuple[int, int]]:
    """Each sequence's index in lexical order, with the length it shares with the one before."""
    order = sorted(range(len(sequences)), key=lambda i: sequences[i].astype(">u8").tobytes())
    for previous, index in zip([None, *order], order, strict=False):
        yield index, 0 if previous is None else common_prefix(sequences[previous], sequences[index])


def cut(sequences: Sequence[np.ndarray], budget: int, unit: int = 1) -> list[tuple[list[int], int]]:
    """Split sequences into micro-batches of about `budget` tree nodes, each as `(indices, node count)`.

    A sequence may overrun the budget by twice its shared prefix, since moving it to the next micro-batch would compute
    that prefix again. So no micro-batch exceeds the budget plus twice its longest sequence. Every `unit` consecutive
    sequences stay together and count as one, and the node count is then an upper bound.
    """
    batches: list[tuple[list[int], int]] = []
    for place, shared in depth_first(sequences[::unit]):
        first, *others = indices = list(range(place * unit, (place + 1) * unit))
        length = sum(len(sequences[index]) for index in indices)
        length -= sum(common_prefix(sequences[first], sequences[index]) for index in others)
        if batches and (grown := batches[-1][1] + length - shared) <= budget + 2 * shared:
            batches[-1][0].extend(indices)
            batches[-1] = (batches[-1][0], grown)
        else:
            batches.append((indices, length))
    return batches


@dataclass(frozen=True)
class Block:
    """Consecutive nodes whose attention is computed in one call."""

    start: int
    end: int
    ancestors: np.ndarray
    """Every earlier node that one of the block's nodes attends to."""


@dataclass(frozen=True)
class Forest:
    """Prefix trees with their nodes in depth-first order.

    Node `i` attends to node `j` exactly when `j <= i < subtree_ends[j]`.
    """

    tokens: np.ndarray
    positions: np.ndarray
    subtree_ends: np.ndarray
    paths: list[list[np.ndarray]]
    """For each group and each of its sequences, the node of every token."""
    bounds: list[tuple[int, int]]
    """Each group's range of nodes."""
    blocks: list[Block]


def pack(groups: Sequence[Sequence[np.ndarray]], block_rows: int = 128) -> Forest:
    """Merge the sequences within each group. Groups share no node and no block."""
    tokens, positions, paths, bounds = [], [], [], []
    blocks: list[Block] = []
    subtree_ends = np.zeros(sum(len(s) for group in groups for s in group), dtype=np.int64)
    size = 0
    for group in groups:
        first, path = size, np.arange(0)
        paths.append([path] * len(group))
        for index, shared in depth_first(group):
            start, size = size, size + len(group[index]) - shared
            path = paths[-1][index] = np.concatenate([path[:shared], np.arange(start, size)])
            subtree_ends[path] = size
            tokens.append(group[index][shared:])
            positions.append(np.arange(shared, len(path)))
            if start > first and size - blocks[-1].start <= block_rows:
                # In depth-first order, later nodes have no outside ancestor that the first one lacks.
                blocks[-1] = Block(blocks[-1].start, size, blocks[-1].ancestors)
            elif size > start:
                blocks.append(Block(start, size, path[:shared]))
        bounds.append((first, size))
    return Forest(np.concatenate(tokens), np.concatenate(positions), subtree_ends[:size], paths, bounds, blocks)
