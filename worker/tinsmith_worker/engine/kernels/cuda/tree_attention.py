"""Attention over packed prefix trees in one launch, visiting only blocks in which something may be visible."""

from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from ...attention.hook import LayerRules
from ...attention.tree import Forest
from ...upload import upload
from .softmax import layer_constants
from .tiles import Tile, attention_tiles
from .tree_kernels import tree_backward_keys, tree_backward_queries, tree_forward


def linked_blocks(
    forest: Forest, queries: int, keys: int, window: int | None, first_node: int = 0, end_node: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Two tables `[query blocks, key blocks]`, for blocks of these many nodes, in a range of whole trees.

    In the first's pairs of blocks every query sees every key. The second has all other pairs in which any does.
    """
    positions, ends = forest.positions[first_node:end_node], forest.subtree_ends[first_node:end_node] - first_node
    count = len(positions)
    rows, columns = np.arange(0, count, queries), np.arange(0, count, keys)
    first, last = rows[:, None], np.minimum(rows + queries, count)[:, None] - 1
    some = (columns <= last) & (first < np.maximum.reduceat(ends, columns))
    whole = (columns + keys <= first) & (last < np.minimum.reduceat(ends, columns))
    if window is not None:
        some &= np.minimum.reduceat(positions, rows)[:, None] - np.maximum.reduceat(positions, columns) < window
        whole &= np.maximum.reduceat(positions, rows)[:, None] - np.minimum.reduceat(positions, columns) < window
    return whole, some & ~whole


def _tables(forest: Forest, tile: Tile, window: int | None, by_key: bool) -> list[np.ndarray]:
    """The kernels' `lines` and `runs`. The blocks with most work come first, so that the programs end together.

    Each group's blocks start at its own first node, so that its sums do not depend on who shares its pass.
    """
    sides = (tile.step, tile.own) if by_key else (tile.own, tile.step)
    lines, runs, work, pairs = [], [], [], 0
    for first, end in forest.bounds:
        whole, masked = (own.T if by_key else own for own in linked_blocks(forest, *sides, window, first, end))
        edges = np.diff(np.stack([whole, masked], axis=1).reshape(2 * len(whole), -1), prepend=False, append=False)
        starts = pairs + np.concatenate([[0], edges.sum(1).cumsum() // 2])
        blocks, pairs = np.arange(first, end, tile.own), starts[-1]
        lines.append(np.stack([blocks, starts[:-1:2], starts[1::2], starts[2::2], np.full_like(blocks, end)], axis=1))
        runs.append(first + edges.nonzero()[1] * tile.step)
        work.append((whole | masked).sum(1))
    return [np.concatenate(lines)[np.argsort(-np.concatenate(work), kind="stable")], np.concatenate(runs)]


class FusedTreeAttention:
    def __init__(self, forest: Forest, device: torch.device) -> None:
        self._forest, self._device = forest, device
        self._nodes = upload([forest.subtree_ends, forest.positions], device)
        self._plans: dict[tuple[Tile, int | None, bool], list[Tensor]] = {}

    def __call__(self, layer: nn.Module, q_THD: Tensor, k_THD: Tensor, v_THD: Tensor, rules: LayerRules) -> Tensor:
        q, k, v = (x.contiguous() for x in (q_THD, k_THD, v_THD))
        return cast(Tensor, _Attend.apply(q, k, v, self, rules))  # type: ignore[no-untyped-call]

    def launch(self, kernel: Any, tile: Tile, rules: LayerRules, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> None:
        by_key = kernel is tree_backward_keys
        if (key := (tile, rules.window, by_key)) not in self._plans:
            self._plans[key] = upload(_tables(self._forest, *key), self._device)
        lines, runs = self._plans[key]
        kernel[(k if by_key else q).shape[1], len(lines)](
            q, k, v, *rest, lines, runs, *self._nodes, len(q), **layer_constants(q, v, rules),
            OWN=tile.own, STEP=tile.step, num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, attention: FusedTreeAttention, rules: LayerRules) -> Tensor:
        count, heads, _ = q.shape
        out = q.new_empty(count, heads, v.shape[2])
        log_totals = q.new_empty(heads, count, dtype=torch.float32)
        attention.launch(tree_forward, attention_tiles(k, v).forward, rules, q, k, v, rules.sinks_H, out, log_totals)
        ctx.attention, ctx.rules = attention, rules
        ctx.save_for_backward(q, k, v, out, log_totals)
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        q, k, v, out, log_totals = ctx.saved_tensors
        dq, dk, dv, means = (torch.empty_like(x) for x in (q, k, v, log_totals))
        tiles, shared = attention_tiles(k, v), (ctx.rules, q, k, v, dout.contiguous(), log_totals, means)
        ctx.attention.launch(tree_backward_queries, tiles.backward_queries, *shared, out, dq)
        ctx.attention.launch(tree_backward_keys, tiles.backward_keys, *shared, dk, dv)
        return dq, dk, dv, None, None
