"""A mixture of experts that routes on the device, so the host never waits and a CUDA graph can capture it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
import triton.language as tl  # type: ignore[import-untyped]
from torch import Tensor

from tinsmith.protocol.adapter_files import Site

from ...lora.expert_products import ExpertProducts
from ...lora.experts import LoraExperts
from ...lora.pairs import Groups, Pairs
from ...lora.routes import Update, Updates
from ...lora.stacks import Stack
from .expert_kernels import expert_expand, expert_outer, expert_product, expert_shrink
from .lora import FEW_ROWS, FixedUpdates, GroupedUpdate, tile_rows
from .softmax import padded
from .tiles import is_hopper

RANKS, FEATURES = 16, 256
LARGE = 128, 256, 8, 4
"""Rows, columns, warps and stages of a 16-bit product on Hopper."""
LIBRARY_ROWS = 1100
"""More than a CUDA graph has, since on some GPUs `grouped_mm` waits for the device."""
MAX_LANES = 16
"""Programs that share one expert's rows."""


def grouped_experts(layer: LoraExperts, hidden_TD: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Replaces `LoraExperts.forward`."""
    return layer.mix(_Products(), hidden_TD, top_k_index, top_k_weights)


def library_experts(layer: LoraExperts, hidden_TD: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """The second candidate, with torch's `grouped_mm` for the frozen weights of a large pass."""
    products = _LibraryProducts() if len(hidden_TD) >= LIBRARY_ROWS else _Products()
    return layer.mix(products, hidden_TD, top_k_index, top_k_weights)


class _Products(ExpertProducts):
    def product(
        self, y: Tensor, x: Tensor, matrices: Tensor, groups: Groups, scale: float = 1.0, add: bool = False
    ) -> None:
        (count, inputs, outputs), dtype, side = matrices.shape, _rounding(x, y), _side(x, matrices)
        few = len(x) <= 16 * count
        large = not few and side == 64 and is_hopper(x.device)
        rows, columns, warps, stages = LARGE if large else (16, side, 4, 3) if few else (64, 2 * side, 4, 3)
        depth, columns = min(side, padded(inputs)), min(columns, padded(outputs))
        # Twice the lanes that even routing would need, since some experts get far more than their share.
        lanes = 1 if few else min(MAX_LANES, -(-2 * len(x) // (count * rows)))
        expert_product[-(-outputs // columns), lanes, count](
            y, x.contiguous(), matrices, *groups, scale, inputs, outputs, *matrices.stride(), add,
            dtype, rows, depth, columns, num_warps=warps, num_stages=stages,
        )  # fmt: skip

    def add_outer(self, matrices: Tensor, left: Tensor, right: Tensor, groups: Groups, scale: float) -> None:
        (count, height, width), dtype, side = matrices.shape, _rounding(left, right), _side(left, right)
        down, across = min(64, padded(height)), min(64, padded(width))
        expert_outer[-(-height // down), -(-width // across), count](
            matrices, left.contiguous(), right.contiguous(), *groups, scale, height, width, dtype, side, down, across
        )

    def update(self, site: Site, updates: Updates, pairs: Pairs) -> Update | None:
        few = isinstance(updates, FixedUpdates) or (pairs.token_count <= FEW_ROWS and not torch.is_grad_enabled())
        if few and isinstance(update := updates.at(site.name, pairs.token_count), GroupedUpdate):
            return _PairwiseUpdate(update, pairs)
        return super().update(site, updates, pairs)


class _LibraryProducts(_Products):
    def multiply(self, x: Tensor, stack: Stack, pairs: Pairs, backward: bool) -> Tensor:
        if type(stack) is not Tensor:
            return super().multiply(x, stack, pairs, backward)
        return F.grouped_mm(x.contiguous(), stack if backward else stack.mT, offs=pairs.groups().ends.int())


def _rounding(*tensors: Tensor) -> Any:
    """The model's dtype, since only adapters are float32 beside it."""
    dtype = min((tensor.dtype for tensor in tensors), key=lambda own: own.itemsize)
    return getattr(tl, str(dtype).removeprefix("torch."))


def _side(*operands: Tensor) -> int:
    """A block with a float32 operand is half as deep, so that it fits the same shared memory."""
    return 128 // max(operand.itemsize for operand in operands)


@dataclass(frozen=True)
class _PairwiseUpdate:
    """All adapters of a decode step in two launches, found through the pass's table."""

    update: GroupedUpdate
    pairs: Pairs

    def forward(self, x: Tensor, y: Tensor) -> Sequence[Tensor]:
        pairs, tables, a = self.pairs, self.update.tables, self.update.a
        low = x.new_empty(len(y), tables.width, dtype=torch.float32)
        grid = min(pairs.token_count, tile_rows(pairs.token_count)) * pairs.top, tables.lanes
        where = pairs.places, pairs.experts, tables.tiles
        expert_shrink[*grid, tables.width // RANKS](
            x.contiguous(), low, *where, a, tables.width, x.shape[1], pairs.top, RANKS, FEATURES
        )
        expert_expand[*grid, -(-y.shape[1] // FEATURES)](
            low, y, *where, a + 1, tables.width, y.shape[1], pairs.top, RANKS, FEATURES
        )
        return ()

    def backward(self, x: Tensor, saved: Sequence[Tensor], dy: Tensor, dx: Tensor | None) -> None:
        raise RuntimeError("a decode step has no backward pass")
