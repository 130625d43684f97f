"""A frozen linear layer on which each range of rows gets its own adapter."""

from collections.abc import Sequence
from typing import Any, Protocol, cast

import torch
from torch import Tensor, nn

from ..layers.frozen import Weight
from ..layers.recompute import recipe_of
from .routes import FusedUpdate, Router, Update


class Product(Protocol):
    """The part of a `Weight` that a stack of experts has too."""

    def forward(self, x: Tensor) -> Tensor: ...

    def backward(self, dy: Tensor) -> Tensor: ...


def lora_linear(x: Tensor, weight: Product, update: Update | None) -> Tensor:
    """`x W' + bias`, plus what the adapters add."""
    if not torch.is_grad_enabled():
        return _project(x, weight, update, keep=False)[0]
    # Adapters are not inputs of the autograd graph, so the first layer needs a dummy leaf to get a backward call.
    anchor = x.new_empty(0, requires_grad=True) if update and not x.requires_grad else None
    return cast(Tensor, _LoraProduct.apply(x, anchor, weight, update))  # type: ignore[no-untyped-call]


def _project(x: Tensor, weight: Product, update: Update | None, keep: bool) -> tuple[Tensor, Sequence[Tensor]]:
    if isinstance(update, FusedUpdate):
        return update.forward_with(cast(Weight, weight), x, keep)
    y = weight.forward(x)
    return y, update.forward(x, y) if update else ()


class _LoraProduct(torch.autograd.Function):
    """Adds adapter gradients straight into each route's flat buffer.

    Autograd would instead build a full-size zero tensor for every slice of every layer.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, anchor: Tensor | None, weight: Product, update: Update | None) -> Tensor:
        y, saved = _project(x, weight, update, keep=True)
        ctx.weight, ctx.update, ctx.dtype = weight, update, x.dtype
        if update:
            ctx.make, ingredients = recipe_of(x)
            ctx.count, ctx.shape = len(ingredients), x.shape
            ctx.save_for_backward(*ingredients, *saved)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, None, None, None]:
        dy = dy.to(ctx.dtype)  # The logits may be wider than their input.
        dx = ctx.weight.backward(dy) if ctx.needs_input_grad[0] else None
        if ctx.update:
            saved = ctx.saved_tensors
            ctx.update.backward(ctx.make(*saved[: ctx.count]).reshape(ctx.shape), saved[ctx.count :], dy, dx)
        return dx, None, None, None


class LoraLinear(nn.Module):
    """Stands in for an `nn.Linear` of the base model."""

    def __init__(self, site: str, weight: Weight, router: Router) -> None:
        super().__init__()
        self.site, self.frozen, self.router = site, weight, router
        self.bias = weight.bias

    @property
    def weight(self) -> Tensor:
        """Some model code reads this, mostly for its dtype."""
        return self.frozen.matrix

    def forward(self, x: Tensor) -> Tensor:
        shape = x.shape
        update = self.router.updates.at(self.site, x.numel() // shape[-1])
        if isinstance(update, FusedUpdate) and not torch.is_grad_enabled():
            # The fused path takes any shape, which saves hundreds of reshapes in a decode step.
            return update.forward_with(self.frozen, x, keep=False)[0]
        y = lora_linear(x.reshape(-1, shape[-1]), self.frozen, update)
        return y.view(*shape[:-1], y.shape[1])
