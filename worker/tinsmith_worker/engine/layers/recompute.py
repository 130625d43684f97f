"""Saves activation memory by recomputing cheap results in the backward pass.

A LoRA layer needs its input for the gradient of A. If that input carries a `Recipe` (a function and its arguments), the
layer saves those arguments, which the graph holds anyway, and rebuilds the input from them. That nearly halves a
training pass's memory.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from transformers.models.llama.modeling_llama import LlamaMLP

from .rebind import same_code


class Recipe(NamedTuple):
    make: Callable[..., Tensor]
    ingredients: Sequence[Tensor]


def with_recipe(x: Tensor, make: Callable[..., Tensor], *ingredients: Tensor) -> Tensor:
    """Record on `x` that `make(*ingredients)` recomputes its elements, in order."""
    if x.requires_grad:
        vars(x)["tinsmith_recipe"] = Recipe(make, ingredients), x._version
    return x


def recipe_of(x: Tensor) -> Recipe:
    """The recipe for `x`. Falls back on saving `x` if it has none, is a partial view, or was modified in place."""
    for whole in (x, x._base):
        if whole is not None and (note := vars(whole).get("tinsmith_recipe")):
            same = whole.numel() == x.numel() and whole.is_contiguous() and x.is_contiguous()
            if same and note[1] == x._version:
                return cast(Recipe, note[0])
    return Recipe(Tensor.detach, [x])


class GatedMlp(NamedTuple):
    """The forward of Llama's MLP."""

    module: Any
    gate: Callable[[Tensor, Tensor], Tensor]

    def __call__(self, x: Tensor) -> Any:
        return self.module.down_proj(self.gate(self.module.gate_proj(x), self.module.up_proj(x)))


def recompute_cheaply(module: Any) -> None:
    if same_code(module.forward, LlamaMLP.forward) and not list(getattr(module.act_fn, "parameters", list)()):
        module.forward = GatedMlp(module, partial(_lean_gate, module.act_fn))


def _lean_gate(activation: Callable[[Tensor], Tensor], gate: Tensor, up: Tensor) -> Tensor:
    if not (gate.requires_grad or up.requires_grad):
        return _gated(activation, gate, up)
    hidden = _Gate.apply(activation, gate, up)  # type: ignore[no-untyped-call]
    return with_recipe(hidden, partial(_gated, activation), gate, up)


def _gated(activation: Callable[[Tensor], Tensor], gate: Tensor, up: Tensor) -> Tensor:
    opening = activation(gate)
    return opening * up if opening is gate else opening.mul_(up)


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, activation: Callable[[Tensor], Tensor], gate: Tensor, up: Tensor) -> Tensor:
        ctx.activation = activation
        ctx.save_for_backward(gate, up)
        return _gated(activation, gate, up)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[None, Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        with torch.enable_grad():
            opening = ctx.activation(gate := gate.detach().requires_grad_())
        (dgate,) = torch.autograd.grad(opening, gate, dy * up)
        return None, dgate, dy * opening
