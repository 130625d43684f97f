"""`torch.matmul` through `matmul.c`, for the products that are not worth a layout of their own."""

import ctypes
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from ...layers.frozen import FrozenWeight, Weight
from ...layers.invariant import Matmul, linear
from ...layers.quantized import Quantized, unpacked
from .gathered import GatheredWeight
from .library import Library
from .panels import PanelWeight


def matmul(library: Library, left: Tensor, right: Tensor) -> Tensor:
    """Both sides have at least two axes, and the leading ones broadcast. Either may be quantized."""
    left, right = unpacked(left), unpacked(right)
    if left.dim() > 2 == right.dim():
        return matmul(library, left.flatten(0, -2), right).view(*left.shape[:-1], right.shape[1])
    if torch.is_grad_enabled() and (left.requires_grad or right.requires_grad):
        return cast(Tensor, _Matmul.apply(library, left, right))  # type: ignore[no-untyped-call]
    (*batch, rows, depth), (*right_batch, right_depth, columns) = left.shape, right.shape
    if depth != right_depth or not all(side.dtype is torch.float32 and side.is_cpu for side in (left, right)):
        raise ValueError(f"cannot multiply {left.dtype} {tuple(left.shape)} by {right.dtype} {tuple(right.shape)}")
    batch = batch if batch == right_batch else list(torch.broadcast_shapes(batch, right_batch))
    if not (y := left.new_empty(*batch, rows, columns)).numel() or not depth:
        return y.zero_()
    left, right = (side.expand(*batch, -1, -1).reshape(-1, *side.shape[-2:]) for side in (left, right))
    right = right if 1 in right.stride()[1:] else right.contiguous()
    sides = (ctypes.c_int64 * 8)(left.data_ptr(), *left.stride(), right.data_ptr(), *right.stride())
    sizes = len(left), rows, depth, columns
    library.functions.batched_product(ctypes.addressof(sides), y.data_ptr(), *sizes, torch.get_num_threads())
    return y


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, library: Library, left: Tensor, right: Tensor) -> Tensor:
        ctx.library = library
        ctx.save_for_backward(left if right.requires_grad else None, right if left.requires_grad else None)
        return matmul(library, left, right)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[None, Tensor | None, Tensor | None]:
        left, right = ctx.saved_tensors
        dleft = None if right is None else matmul(ctx.library, dy, right.mT)
        return None, dleft, None if left is None else matmul(ctx.library, left.mT, dy)


@dataclass(frozen=True, kw_only=True)
class QuantizedWeight(FrozenWeight):
    matmul: Matmul

    def forward(self, x: Tensor) -> Tensor:
        return linear(self.matmul, x, unpacked(self.matrix), self.bias)

    def backward(self, dy: Tensor) -> Tensor:
        return self.matmul(dy, unpacked(self.matrix))


def freeze(library: Library, matrix: Tensor, bias: Tensor | None) -> Weight:
    if isinstance(matrix, Quantized):
        if GatheredWeight.suits(library, matrix):
            return GatheredWeight(library, matrix, bias)
        return QuantizedWeight(matrix, bias, matmul=partial(matmul, library))
    return PanelWeight(library, matrix, bias)
