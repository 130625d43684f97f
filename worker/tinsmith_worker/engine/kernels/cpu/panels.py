"""Base weights in the layout of `products.c`. One copy serves forward, backward and embedding lookups."""

import ctypes
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...layers.frozen import narrowed
from .library import Library, require_floats


def to_panels(matrix: Tensor, lanes: int) -> Tensor:
    """In bfloat16 if that loses nothing. The kernels widen it to float32 as they read it."""
    stored = narrowed(matrix)
    if padding := -len(matrix) % (2 * lanes):
        stored = F.pad(stored, (0, 0, 0, padding))
    halves = stored.reshape(-1, 2, lanes, matrix.shape[1])
    order = (0, 3, 2, 1) if stored.dtype is torch.bfloat16 else (0, 3, 1, 2)
    return halves.permute(order).clone(memory_format=torch.contiguous_format)


def panel_rows(panels: Tensor, indices: Tensor, lanes: int) -> Tensor:
    panel, half, lane = indices // (2 * lanes), indices // lanes % 2, indices % lanes
    return panels[panel, :, lane, half].float() if panels.dtype is torch.bfloat16 else panels[panel, :, half, lane]


class PanelWeight:
    def __init__(self, library: Library, matrix: Tensor, bias: Tensor | None) -> None:
        self._functions, self._lanes, self.bias = library.functions, library.lanes, bias
        self.outputs, self.inputs = matrix.shape
        self._panels = to_panels(matrix, self._lanes)
        narrow = self._panels.dtype is torch.bfloat16
        self.header = (ctypes.c_int64 * 4)(self._panels.data_ptr(), self.inputs, self.outputs, narrow)

    def locate(self) -> None:
        """Make `header` point at the panels. Only those of a sharded base ever move."""

    @property
    def addresses(self) -> tuple[int, int]:
        """Of the `Weight` and of the bias, for C code that calls `forward` itself."""
        if self.bias is not None:
            require_floats(self.bias, self.outputs)
        return ctypes.addressof(self.header), 0 if self.bias is None else self.bias.data_ptr()

    @property
    def shape(self) -> tuple[int, int]:
        return self.outputs, self.inputs

    @cached_property
    def matrix(self) -> Tensor:
        """A second copy, made only if model code asks for the weight itself."""
        return self.rows(torch.arange(self.outputs))

    def rows(self, indices: Tensor) -> Tensor:
        self.locate()
        return panel_rows(self._panels, indices, self._lanes)

    def forward(self, x: Tensor, adapters: tuple[int, int, int, int] = (0, 0, 0, 0)) -> Tensor:
        """`adapters` are the last four arguments of the C function."""
        y = self._multiply(self._functions.forward, x, self.inputs, self.outputs, *adapters)
        return y if self.bias is None else y.add_(self.bias)

    def backward(self, dy: Tensor) -> Tensor:
        return self._multiply(self._functions.backward, dy, self.outputs, self.inputs, False)

    def _multiply(self, function: Any, x: Tensor, depth: int, width: int, *rest: int) -> Tensor:
        rows = require_floats(x := x.contiguous(), depth)
        y = x.new_empty((*x.shape[:-1], width))
        self.locate()
        function(ctypes.addressof(self.header), x.data_ptr(), y.data_ptr(), rows, torch.get_num_threads(), *rest)
        return y
