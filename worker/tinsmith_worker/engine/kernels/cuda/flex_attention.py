"""Attention over packed prefix trees by torch's FlexAttention, as a second candidate beside our own kernels."""

from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from ...attention.hook import LayerRules
from ...attention.tree import Forest
from ...upload import send
from .parity import AttentionShape
from .tree_attention import FusedTreeAttention, linked_blocks

SIDE = 128
LEAST_NODES = 4 * SIDE
"""torch would compile further variants for shorter passes."""


@cache
def _compiled() -> Any:
    return torch.compile(flex_attention, dynamic=True, fullgraph=True)


def suits_flex(shape: AttentionShape) -> bool:
    """With small heads, there is too little to gain for the time that compiling takes."""
    return shape.k_size >= 64 and shape.rules.softcap is None and shape.rules.sinks_H is None


class FlexTreeAttention(FusedTreeAttention):
    def __init__(self, forest: Forest, device: torch.device) -> None:
        super().__init__(forest, device)
        self._masks: dict[int | None, BlockMask] = {}

    def __call__(self, layer: nn.Module, q_THD: Tensor, k_THD: Tensor, v_THD: Tensor, rules: LayerRules) -> Tensor:
        if len(q_THD) < LEAST_NODES:
            return super().__call__(layer, q_THD, k_THD, v_THD, rules)
        if rules.window not in self._masks:
            self._masks[rules.window] = self._mask(rules.window)
        q, k, v = (x.contiguous()[None].transpose(1, 2) for x in (q_THD, k_THD, v_THD))
        for x in (q, k, v):
            torch._dynamo.mark_static(x, [1, 3])
        # Each shape of layer has variants by length and by which inputs need gradients, more than torch allows.
        with torch._dynamo.config.patch(recompile_limit=256):
            out: Tensor = _compiled()(q, k, v, block_mask=self._masks[rules.window], scale=rules.scale, enable_gqa=True)
        return out.squeeze(0).transpose(0, 1)

    def _mask(self, window: int | None) -> BlockMask:
        forest, to_device = self._forest, partial(send, device=self._device)
        whole, masked = linked_blocks(forest, SIDE, SIDE, window)
        count = len(forest.tokens)
        ends, positions = (to_device(np.pad(x, (0, -count % SIDE))) for x in (forest.subtree_ends, forest.positions))
        reach = positions + (window or count)

        def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key <= query) & (query < ends[key]) & (positions[query] < reach[key])

        lists = [x for linked in (masked, whole) for x in (linked.sum(1), np.argsort(~linked, axis=1, kind="stable"))]
        counts, blocks, whole_counts, whole_blocks = (to_device(x.astype(np.int32))[None, None] for x in lists)
        return BlockMask.from_kv_blocks(counts, blocks, whole_counts, whole_blocks, SIDE, sees, (count, count))
