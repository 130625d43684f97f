"""Linear layers for a decode step, whose time goes to reading the weights and to launches.

Layers that share an input, such as those of queries, keys and values, take two launches together, adapters included.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor, nn

from ...layers.quantized import Quantized
from ...lora.linear import LoraLinear
from ...upload import upload
from .linear_kernels import complete, project
from .lora import GroupedLora, GroupedUpdate, Tables

MAX_ROWS = 64
"""The most rows for this path, where one program takes all rows. With more, launches matter less and cuBLAS is used."""
SIDE, RESULT_SIDE = 64, 128
"""Output features per program, in the first launch and in the second."""
LOW_SPLITS, MAX_SPLITS = 8, 8
PROGRAMS = 192
"""The sum over inputs is split until about this many programs stream the weights."""


def sibling_groups(model: nn.Module, run: Callable[[], object]) -> list[list[LoraLinear]]:
    """The layers that `run` calls exactly once, grouped by their input tensor."""
    calls: list[tuple[LoraLinear, Tensor, int]] = []
    with ExitStack() as hooks:
        for layer in model.modules():
            if (
                isinstance(layer, LoraLinear)
                and layer.weight.is_contiguous()
                and not isinstance(layer.weight, Quantized)
            ):
                hooks.enter_context(
                    layer.register_forward_pre_hook(lambda own, args: calls.append((own, args[0], args[0]._version)))
                )
        run()
    called = [layer for layer, _, _ in calls]
    groups: dict[tuple[int, int], list[LoraLinear]] = {}
    for layer, x, version in calls:
        if called.count(layer) == 1:
            groups.setdefault((id(x), version), []).append(layer)
    return list(groups.values())


class JointLinear:
    """Linear layers with one input. The first layer's call computes all, and later calls pick up their results."""

    def __init__(self, layers: Sequence[LoraLinear], lora: GroupedLora) -> None:
        self.layers = layers
        self._weights = tuple(layer.weight for layer in layers)
        self._sizes = tuple(len(weight) for weight in self._weights)
        self._biases = None
        if any(layer.bias is not None for layer in layers):
            own = [layer.weight.new_zeros(len(layer.weight)) if layer.bias is None else layer.bias for layer in layers]
            self._biases = torch.cat(own)
        (self._matrices,) = upload([np.array([2 * lora.numbers[layer.site] for layer in layers])], lora.device)
        self._waiting: dict[int, tuple[Tensor, Tensor]] = {}

    def forward(self, index: int, x: Tensor) -> Tensor:
        if index == 0:
            tables = self._tables(x)
            self._waiting = {i: (x, y) for i, y in enumerate(self._compute(x, tables))} if tables else {}
        source, result = self._waiting.pop(index, (None, x))
        return result if source is x else LoraLinear.forward(self.layers[index], x)

    def _tables(self, x: Tensor) -> Tables | None:
        """The pass's LoRA tables, or None if the layers should run separately."""
        count, weight = x.numel() // x.shape[-1], self._weights[0]
        if count > MAX_ROWS or torch.is_grad_enabled() or (x.dtype, x.shape[-1]) != (weight.dtype, weight.shape[1]):
            return None
        updates = (layer.router.updates.at(layer.site, count) for layer in self.layers)
        return next((update.tables for update in updates if isinstance(update, GroupedUpdate)), None)

    def _compute(self, x: Tensor, tables: Tables) -> tuple[Tensor, ...]:
        sizes, inputs, width = self._sizes, x.shape[-1], tables.width
        count, blocks = x.numel() // inputs, sum(-(-size // SIDE) for size in sizes)
        depth = 128 if x.itemsize == 2 else 32
        rows, stages = (32, 4) if count <= 32 else (64, 3)  # Either way 96 KiB of shared memory.
        splits = 1 << (min(MAX_SPLITS, -(-PROGRAMS // blocks), -(-inputs // depth)) - 1).bit_length()
        sums = x.new_empty(splits, count, sum(sizes), dtype=torch.float32)
        low = sums.new_empty(len(sizes), LOW_SPLITS, count, width)
        results = tuple(x.new_empty(*x.shape[:-1], size) for size in sizes)
        shared = tables.tiles, self._matrices, count, width
        project[blocks * splits + LOW_SPLITS * len(sizes) * (width // 16) * tables.lanes,](
            x.contiguous(), self._weights, sums, low, *shared, tables.lanes,
            inputs, sizes, sum(sizes), blocks, rows, SIDE, depth, splits, LOW_SPLITS, num_stages=stages,
        )  # fmt: skip
        complete[sum(-(-size // RESULT_SIDE) for size in sizes), tables.lanes](
            sums, low, self._biases, results, *shared, sizes, sum(sizes), RESULT_SIDE, splits, LOW_SPLITS,
            num_stages=1,
        )  # fmt: skip
        return results
