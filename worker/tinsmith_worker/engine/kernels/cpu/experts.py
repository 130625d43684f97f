"""The products of all experts of a layer, in one C call each."""

import ctypes
import struct
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...layers.quantized import Quantized
from ...lora.expert_products import ExpertProducts
from ...lora.pairs import Groups, Pairs
from ...lora.stacks import Stack
from .gathered import GatheredWeight
from .library import Library, require_floats
from .panels import PanelWeight


class PanelStack:
    """All experts' matrices as one tall weight, in which each expert starts a panel."""

    def __init__(self, library: Library, whole: Tensor) -> None:
        self.shape = whole.shape
        padding = -whole.shape[1] % (2 * library.lanes)
        self._height = whole.shape[1] + padding
        self.tall: PanelWeight
        if isinstance(whole, Quantized):
            self.tall = GatheredWeight(library, whole, None)
        else:
            tall = (F.pad(whole, (0, 0, 0, padding)) if padding else whole).flatten(0, 1)
            self.tall = PanelWeight(library, tall, None)

    def __getitem__(self, experts: Tensor) -> Tensor:
        return self.tall.rows(experts[:, None] * self._height + torch.arange(self.shape[1]))


class GroupedProducts(ExpertProducts):
    def __init__(self, library: Library) -> None:
        self._library = library

    def freeze(self, whole: Tensor) -> Stack:
        """A quantized stack stays as it is."""
        panels = GatheredWeight.suits(self._library, whole) if isinstance(whole, Quantized) else type(whole) is Tensor
        return PanelStack(self._library, whole) if panels else whole

    def multiply(self, x: Tensor, stack: Stack, pairs: Pairs, backward: bool) -> Tensor:
        if not isinstance(stack, PanelStack):
            return super().multiply(x, stack, pairs, backward)
        count, outputs, inputs = stack.shape
        depth, columns = (outputs, inputs) if backward else (inputs, outputs)
        x, y = x.contiguous(), x.new_empty(len(x), columns)
        _require_rows(groups := pairs.groups(), count, (x, depth))
        stack.tall.locate()
        arguments = ctypes.addressof(stack.tall.header), outputs, x.data_ptr(), y.data_ptr(), backward
        _call(self._library.functions.stack_product, groups, *arguments)
        return y

    def product(
        self, y: Tensor, x: Tensor, matrices: Tensor, groups: Groups, scale: float = 1.0, add: bool = False
    ) -> None:
        count, depth, columns = matrices.shape
        x, matrices = x.contiguous(), matrices if 1 in matrices.stride()[1:] else matrices.contiguous()
        _require_rows(groups, count, (x, depth), (y, columns))
        header = _describe(matrices, scale)
        arguments = ctypes.addressof(header), x.data_ptr(), y.data_ptr(), add
        _call(self._library.functions.grouped_product, groups, *arguments)

    def add_outer(self, matrices: Tensor, left: Tensor, right: Tensor, groups: Groups, scale: float) -> None:
        count, depth, columns = matrices.shape
        left, right = left.contiguous(), right.contiguous()
        require_floats(matrices, columns)
        _require_rows(groups, count, (left, depth), (right, columns))
        header = _describe(matrices, scale)
        _call(
            self._library.functions.grouped_outer, groups, ctypes.addressof(header), left.data_ptr(), right.data_ptr()
        )


def _require_rows(groups: Groups, count: int, *tensors: tuple[Tensor, int]) -> None:
    rows = min(require_floats(tensor, width) for tensor, width in tensors)
    starts, ends = (own.numpy() for own in groups)
    fine = all(own.shape == (count,) and own.dtype == "int64" and own.flags.c_contiguous for own in (starts, ends))
    if not fine or starts.min() < 0 or ends.max() > rows:
        raise ValueError(f"expected {count} groups within {rows} rows")


def _describe(matrices: Tensor, scale: float) -> Any:
    """The `Matrices` of `products.c`."""
    if matrices.dtype is not torch.float32 or not matrices.is_cpu:
        raise ValueError(f"expected float32 matrices on the CPU, and got {matrices.dtype}")
    fields = matrices.data_ptr(), *matrices.shape[1:], *matrices.stride(), scale
    return (ctypes.c_int64 * 7).from_buffer_copy(struct.pack("6qd", *fields))


def _call(function: Any, groups: Groups, *arguments: int) -> None:
    starts, ends = groups
    header = (ctypes.c_int64 * 4)(starts.data_ptr(), ends.data_ptr(), len(starts), torch.get_num_threads())
    function(ctypes.addressof(header), *arguments)
