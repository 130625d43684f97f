"""A sharded base in the layout of `products.c`, so that the kernels read a gathered layer where FSDP has put it.

It then needs no unpacked copy, and gives the same bits as a base that is not sharded.
"""

import ctypes
from dataclasses import dataclass, replace
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from ...layers.quantized import Quantized
from ...model.fsdp import Plain, Sharded
from .library import Library
from .panels import PanelWeight, panel_rows, to_panels

KIND = "panels of {} lanes"


@dataclass(frozen=True)
class Panels:
    """A matrix, or a stack as one tall matrix in which each expert starts a panel."""

    panels: Tensor
    shape: tuple[int, ...]
    lanes: int
    dtype = torch.float32

    @classmethod
    def of(cls, lanes: int, whole: Tensor) -> "Panels":
        padding = -whole.shape[-2] % (2 * lanes)
        return cls(
            to_panels((F.pad(whole, (0, 0, 0, padding)) if padding else whole).flatten(0, -2), lanes),
            whole.shape,
            lanes,
        )

    @property
    def kind(self) -> str:
        return KIND.format(self.lanes)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (self.panels,)

    def with_tensors(self, *tensors: Tensor) -> "Panels":
        return replace(self, panels=tensors[0])

    def select(self, index: int | Tensor) -> Plain:
        rows = torch.arange(self.shape[0])[index]  # This checks bounds, which the padding would otherwise extend.
        if len(self.shape) == 3:
            rows = rows[..., None] * (len(self.panels) * 2 * self.lanes // self.shape[0]) + torch.arange(self.shape[1])
        return Plain(panel_rows(self.panels, rows, self.lanes), self.dtype)

    def unpack(self) -> Tensor:
        return self.select(torch.arange(self.shape[0])).values


class GatheredWeight(PanelWeight):
    def __init__(self, library: Library, whole: Quantized, bias: Tensor | None) -> None:
        self._functions, self._lanes, self.bias, self._whole = library.functions, library.lanes, bias, whole
        self._sharded = cast(Sharded, whole.blocks)
        self.unit = self._sharded.unit
        *experts, self.outputs, self.inputs = whole.shape
        if experts:
            self.outputs = experts[0] * (self.outputs + -self.outputs % (2 * self._lanes))
        self.header = (ctypes.c_int64 * 4)(0, self.inputs, self.outputs, False)

    @staticmethod
    def suits(library: Library, whole: Quantized) -> bool:
        return whole.blocks.kind == KIND.format(library.lanes) and not whole.transposed

    @property
    def matrix(self) -> Tensor:
        """The stand-in, since a copy that stays would undo the sharding."""
        return self._whole

    def locate(self) -> None:
        self._panels = cast(Panels, self._sharded.fetch()).panels
        self.header[0], self.header[3] = self._panels.data_ptr(), self._panels.dtype is torch.bfloat16
