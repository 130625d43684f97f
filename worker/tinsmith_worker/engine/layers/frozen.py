"""A frozen weight matrix with its forward and backward products, and an embedding that looks up its rows."""

from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .quantized import unpacked


def narrowed(whole: Tensor) -> Tensor:
    """The weight in bfloat16 if that loses nothing, and otherwise as it is."""
    short = whole.bfloat16()
    # Compare in chunks, since the comparison makes a float32 copy.
    return short if all(map(torch.equal, short.split(1024), whole.split(1024))) else whole


class Weight(Protocol):
    @property
    def matrix(self) -> Tensor:
        """`[outputs, inputs]`. A weight stored in another layout has to make a copy, so prefer `shape` and `rows`."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def bias(self) -> Tensor | None: ...

    def rows(self, indices: Tensor) -> Tensor:
        """`matrix[indices]`."""

    def forward(self, x: Tensor) -> Tensor:
        """`x W' + bias`, in a new tensor."""

    def backward(self, dy: Tensor) -> Tensor:
        """`dy W`, in a new tensor."""


@dataclass(frozen=True)
class FrozenWeight:
    matrix: Tensor
    bias: Tensor | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.matrix.shape

    def rows(self, indices: Tensor) -> Tensor:
        return self.matrix[indices]

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, unpacked(self.matrix), self.bias)

    def backward(self, dy: Tensor) -> Tensor:
        return dy @ unpacked(self.matrix)


class WideWeight(FrozenWeight):
    """Gives its float32 sums unrounded, which only CUDA can. In bfloat16, a logit above 16 is a multiple of 0.125."""

    def forward(self, x: Tensor) -> Tensor:
        y = torch.mm(x, unpacked(self.matrix).T, out_dtype=torch.float32)
        return y if self.bias is None else y.add_(self.bias)


class FrozenEmbedding(nn.Module):
    """Stands in for a float32 `nn.Embedding` on a CPU, and can share its table with the unembedding."""

    def __init__(self, table: Weight) -> None:
        super().__init__()
        self.table, self._indices = table, torch.arange(table.shape[0])
        # transformers learns a model's device and dtype from its first parameter, and there may be no other.
        self.marker = nn.Parameter(torch.empty(0, dtype=torch.float32), requires_grad=False)

    @property
    def weight(self) -> Tensor:
        return self.table.matrix

    def forward(self, indices: Tensor) -> Tensor:
        # Going through `_indices` checks bounds. Plain indexing would accept padding rows and negative indices.
        return self.table.rows(self._indices.index_select(0, indices.flatten()).view(indices.shape))
