"""Replaces transformers' rotary embedding, which takes ten operations, with one fused call."""

import inspect
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from .rebind import rebound

NAME = "apply_rotary_pos_emb"
Rotation = Callable[..., tuple[Tensor, Tensor]]
Kernel = Callable[[Tensor, Tensor, Tensor, Tensor, bool], tuple[Tensor, Tensor]]
"""Rotates queries and keys `[1, T, H, D]` by a cosine and sine `[1, T, D]`, or the inverse. All are contiguous."""


def _turn(kernel: Kernel, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, back: bool) -> tuple[Tensor, Tensor]:
    # transformers passes `[1, H, T, D]` views of memory that is laid out as `[1, T, H, D]`.
    q, k = kernel(q.transpose(1, 2).contiguous(), k.transpose(1, 2).contiguous(), cos, sin, back)
    return q.transpose(1, 2), k.transpose(1, 2)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Kernel, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        ctx.kernel = kernel
        ctx.save_for_backward(cos, sin)
        return _turn(kernel, q, k, cos, sin, back=False)

    @staticmethod
    def backward(ctx: Any, dq: Tensor, dk: Tensor) -> tuple[None, Tensor, Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return None, *_turn(ctx.kernel, dq, dk, cos, sin, back=True), None, None


def rotation_by(kernel: Kernel, stock: Rotation, size: int) -> Rotation | None:
    """A fused replacement for `stock`, or None unless `stock` is the usual rotate-half RoPE.

    The replacement still passes calls with unusual arguments to `stock`.
    """
    x = torch.arange(1.0, size + 1, device="cpu").view(1, 1, 1, size)
    try:
        quarter_turn, _ = stock(x, x, torch.zeros_like(x[0]), torch.ones_like(x[0]))
        scaled, _ = stock(x, x, x[0], torch.zeros_like(x[0]))
    except (RuntimeError, TypeError, ValueError):  # It takes other arguments, or angles for half a head.
        return None
    expected = torch.cat([-x[..., size // 2 :], x[..., : size // 2]], dim=-1)
    if not (torch.equal(quarter_turn, expected) and torch.equal(scaled, x * x)):
        return None

    def rotate(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if kwargs or len(args) != 4 or not all(map(torch.is_tensor, args)):
            return stock(*args, **kwargs)
        q, k, cos, sin = args
        shape = q.shape
        packed = len(shape) == k.dim() == 4 and shape[0] == k.shape[0] == 1 and shape[3] % 2 == 0
        if not (packed and cos.shape == sin.shape == (1, *shape[2:]) == (1, *k.shape[2:]) and q.dtype == k.dtype):
            return stock(*args)
        cos, sin = cos.contiguous(), sin.contiguous()
        if not torch.is_grad_enabled():
            return _turn(kernel, q, k, cos, sin, back=False)
        rotated: tuple[Tensor, Tensor] = _Rotate.apply(kernel, q, k, cos, sin)  # type: ignore[no-untyped-call]
        return rotated

    return rotate


def stock_rotation(module: nn.Module) -> Rotation | None:
    """The rotary function that this module's own forward calls, or None."""
    forward = inspect.unwrap(type(module).forward)
    if not isinstance(forward, FunctionType) or NAME not in forward.__code__.co_names:
        return None
    if "forward" in vars(module) and getattr(module.forward, "__code__", None) is not forward.__code__:
        return None  # Other code has replaced this module's forward.
    rotation: Rotation | None = forward.__globals__.get(NAME)
    return rotation


def forward_with(module: nn.Module, rotation: Rotation) -> MethodType:
    return rebound(module, {NAME: rotation})
