# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""RMSNorm in one launch forward and one backward. transformers takes eight, and keeps float32 copies."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from ...layers.norm import KernelNorm
from .softmax import load_vectors, padded, store_vectors

BLOCK = 2048
"""A program takes several rows if they are shorter than this, as in a per-head norm."""


@triton.jit(do_not_specialize=["count"])
def _normalize(x, dy, weight, out, count, eps, SIZE: tl.constexpr, SHIFT: tl.constexpr, ROWS: tl.constexpr):
    """With `dy`, the result is the gradient of `x`."""
    rows, d = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, padded(SIZE))[None, :]
    gain = tl.load(weight + d, d < SIZE, other=0.0).to(tl.float32) + SHIFT
    own = load_vectors(x, rows, rows < count, SIZE).to(tl.float32)
    if dy is not None:
        gain *= load_vectors(dy, rows, rows < count, SIZE).to(tl.float32)
    factor = tl.rsqrt(tl.sum(own * own, 1) / SIZE + eps)[:, None]
    unit = own * factor
    result = unit * gain if dy is None else (gain - unit * (tl.sum(gain * unit, 1) / SIZE)[:, None]) * factor
    store_vectors(out, rows, rows < count, result, SIZE)


@dataclass(frozen=True)
class FusedNorm(KernelNorm):
    """`(weight + shift) * x / rms(x)`."""

    weight: Tensor
    eps: float
    shift: float

    def run(self, x: Tensor, dy: Tensor | None = None) -> Tensor:
        (size,), out = self.weight.shape, x.new_empty(x.shape)
        if x.shape[-1] != size:
            raise ValueError(f"a norm of {size} features got {x.shape[-1]}")
        count, side = x.numel() // size, 1 << max(4, (size - 1).bit_length())
        rows, dy = max(1, BLOCK // side), None if dy is None else dy.contiguous()
        _normalize[-(-count // rows),](
            x.contiguous(), dy, self.weight, out, count, self.eps, size, self.shift, rows,
            num_warps=8 if side > BLOCK else 4,
        )  # fmt: skip
        return out


def fused_norm(module: nn.Module) -> FusedNorm | None:
    """A fused norm, or None unless the module scales by `weight` or, as Gemma's does, by `1 + weight`."""
    weight = getattr(module, "weight", None)
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if not isinstance(weight, Tensor) or weight.dim() != 1 or eps is None:
        return None
    gain = module(torch.ones_like(weight)[None])[0].float()
    for shift in (0.0, 1.0):
        if torch.allclose(gain, weight.float() + shift, rtol=1e-2, atol=1e-6):
            return FusedNorm(weight.detach().contiguous(), float(eps), shift)
    return None
