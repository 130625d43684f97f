"""A frozen linear layer on which each range of rows gets its own adapter."""

from typing import Any, cast

import torch
from torch import Tensor, nn

from .frozen import FrozenWeight
from .routes import Router, Update


def lora_linear(x: Tensor, weight: FrozenWeight, update: Update | None) -> Tensor:
    """`x W' + bias`, plus what the adapters add."""
    if not torch.is_grad_enabled():
        y = weight.forward(x)
        if update:
            update.forward(x, y)
        return y
    # The adapters are no inputs of the graph, so the first layer needs a leaf to get a backward call.
    anchor = x.new_empty(0, requires_grad=True) if update and not x.requires_grad else None
    return cast(Tensor, _LoraProduct.apply(x, anchor, weight, update))  # type: ignore[no-untyped-call]


class _LoraProduct(torch.autograd.Function):
    """Adds adapter gradients straight into each route's flat buffer.

    Autograd would instead build a full-size zero tensor for every slice of every layer.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, anchor: Tensor | None, weight: FrozenWeight, update: Update | None) -> Tensor:
        y = weight.forward(x)
        ctx.weight, ctx.update = weight, update
        if update:
            ctx.save_for_backward(x, *update.forward(x, y))
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, None, None, None]:
        dx = ctx.weight.backward(dy) if ctx.needs_input_grad[0] else None
        if ctx.update:
            x, *saved = ctx.saved_tensors
            ctx.update.backward(x, saved, dy, dx)
        return dx, None, None, None


class LoraLinear(nn.Module):
    """Stands in for an `nn.Linear` of the base model."""

    def __init__(self, site: str, weight: FrozenWeight, router: Router) -> None:
        super().__init__()
        self.site, self.frozen, self.router = site, weight, router
        # Model code reads these for their dtype and shape.
        self.weight, self.bias = weight.matrix.detach(), weight.bias

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        y = lora_linear(rows, self.frozen, self.router.updates.at(self.site, len(rows)))
        return y.view(*x.shape[:-1], y.shape[-1])
