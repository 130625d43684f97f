"""A weight matrix of the base model, and its two products."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class FrozenWeight:
    matrix: Tensor
    """`[outputs, inputs]`."""
    bias: Tensor | None = None
    packed: Tensor | None = None
    """A copy in oneDNN's own layout, which multiplies faster on a CPU, most of all for few rows."""

    def forward(self, x: Tensor) -> Tensor:
        if self.packed is None:
            return F.linear(x, self.matrix, self.bias)
        y: Tensor = torch.ops.mkldnn._linear_pointwise(x, self.packed, self.bias, "none", [], "")
        return y

    def backward(self, dy: Tensor) -> Tensor:
        return dy @ self.matrix
