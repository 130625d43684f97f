"""The base of the CPU and CUDA norms: one kernel does forward and backward, and only the input is saved."""

import inspect
from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn

from .recompute import with_recipe


def is_norm(module: nn.Module) -> bool:
    """A gated norm takes a second argument, and is left alone."""
    return "rmsnorm" in type(module).__name__.lower() and len(inspect.signature(type(module).forward).parameters) == 2


class KernelNorm(ABC):
    """Stands in for the `forward` of a norm whose weight is frozen."""

    @abstractmethod
    def run(self, x: Tensor, dy: Tensor | None = None) -> Tensor:
        """With `dy`, the result is the gradient of `x`."""

    def __call__(self, x: Tensor) -> Tensor:
        if not x.requires_grad:
            return self.run(x)
        return with_recipe(_Normalize.apply(self, x), self.run, x)  # type: ignore[no-untyped-call]


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, norm: KernelNorm, x: Tensor) -> Tensor:
        ctx.norm = norm
        ctx.save_for_backward(x)
        return norm.run(x)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[None, Tensor]:
        return None, ctx.norm.run(*ctx.saved_tensors, dy)
