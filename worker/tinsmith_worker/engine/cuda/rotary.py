# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""Rotary position embedding of queries and keys in one launch, where transformers takes ten."""

import inspect
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from .softmax import padded

NAME = "apply_rotary_pos_emb"
VECTORS = 32
Rotation = Callable[..., tuple[Tensor, Tensor]]


@triton.jit
def _rotate(
    x, y, cos, sin, block, count, HEADS: tl.constexpr, HALF: tl.constexpr, BACK: tl.constexpr, VECTORS: tl.constexpr
):
    index = (block * VECTORS + tl.arange(0, VECTORS)).to(tl.int64)[:, None]
    d = tl.arange(0, padded(HALF))[None, :]
    inside = (index < count * HEADS) & (d < HALF)
    own, angle = index * (2 * HALF) + d, index // HEADS * (2 * HALF) + d
    x1, x2 = tl.load(x + own, inside).to(tl.float32), tl.load(x + own + HALF, inside).to(tl.float32)
    cos1, cos2 = tl.load(cos + angle, inside).to(tl.float32), tl.load(cos + angle + HALF, inside).to(tl.float32)
    sin1, sin2 = tl.load(sin + angle, inside).to(tl.float32), tl.load(sin + angle + HALF, inside).to(tl.float32)
    if BACK:
        sin1, sin2 = -sin2, -sin1
    tl.store(y + own, x1 * cos1 - x2 * sin1, inside)
    tl.store(y + own + HALF, x2 * cos2 + x1 * sin2, inside)


@triton.jit(do_not_specialize=["count", "q_blocks"])
def _rotate_both(
    q, k, new_q, new_k, cos, sin, count, q_blocks,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr, BACK: tl.constexpr, VECTORS: tl.constexpr,
):  # fmt: skip
    block = tl.program_id(0)
    if block < q_blocks:
        _rotate(q, new_q, cos, sin, block, count, HEADS, HALF, BACK, VECTORS)
    else:
        _rotate(k, new_k, cos, sin, block - q_blocks, count, KV_HEADS, HALF, BACK, VECTORS)


def _launch(q_1HTD: Tensor, k_1HTD: Tensor, cos: Tensor, sin: Tensor, back: bool) -> tuple[Tensor, Tensor]:
    q, k = (x.transpose(1, 2).contiguous() for x in (q_1HTD, k_1HTD))  # As the projections left them.
    new_q, new_k = q.new_empty(q.shape), k.new_empty(k.shape)
    (_, count, heads, size), kv_heads = q.shape, k.shape[2]
    q_blocks, k_blocks = (-(-count * own // VECTORS) for own in (heads, kv_heads))
    _rotate_both[q_blocks + k_blocks,](
        q, k, new_q, new_k, cos, sin, count, q_blocks, heads, kv_heads, size // 2, back, VECTORS
    )
    return new_q.transpose(1, 2), new_k.transpose(1, 2)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(cos, sin)
        return _launch(q, k, cos, sin, back=False)

    @staticmethod
    def backward(ctx: Any, dq: Tensor, dk: Tensor) -> tuple[Tensor, Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return *_launch(dq, dk, cos, sin, back=True), None, None


def fused_rotation(stock: Rotation, size: int) -> Rotation | None:
    """None unless `stock` turns one half of each head against the other. It still gets any unusual call."""
    x = torch.arange(1.0, size + 1, device="cpu").view(1, 1, 1, size)
    try:
        quarter_turn, _ = stock(x, x, torch.zeros_like(x[0]), torch.ones_like(x[0]))
    except (RuntimeError, TypeError, ValueError):  # It takes other arguments, or angles for half a head.
        return None
    if not torch.equal(quarter_turn, torch.cat([-x[..., size // 2 :], x[..., : size // 2]], dim=-1)):
        return None

    def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        packed = q.dim() == k.dim() == 4 and len(q) == len(k) == 1 and q.shape[3] % 2 == 0
        if args or kwargs or not (packed and cos.shape == sin.shape == q[:, 0].shape == k[:, 0].shape):
            return stock(q, k, cos, sin, *args, **kwargs)
        rotated: tuple[Tensor, Tensor] = _Rotate.apply(q, k, cos.contiguous(), sin.contiguous())
        return rotated

    return rotate


def stock_rotation(module: nn.Module) -> Rotation | None:
    """The function by which this module's own forward rotates, if it does."""
    forward = inspect.unwrap(type(module).forward)
    if "forward" in vars(module) or not isinstance(forward, FunctionType) or NAME not in forward.__code__.co_names:
        return None
    rotation: Rotation | None = forward.__globals__.get(NAME)
    return rotation


def forward_with(module: nn.Module, rotation: Rotation) -> MethodType:
    """The module's forward, seeing `rotation` under the stock name. Other models in the process keep theirs."""
    stock = inspect.unwrap(type(module).forward)
    forward = FunctionType(stock.__code__, stock.__globals__ | {NAME: rotation}, None, None, stock.__closure__)
    forward.__defaults__, forward.__kwdefaults__ = stock.__defaults__, stock.__kwdefaults__
    return MethodType(forward, module)
