# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""Top-p truncation in one launch, without a sort."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK, BITS, WARPS = 4096, 3, 16


@triton.jit
def _load(row, start, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """Logprobs, and the bits of their magnitudes, which as integers order the tokens from the likeliest on."""
    index = start + tl.arange(0, BLOCK)
    logprobs = tl.load(row + index, index < VOCAB, other=float("-inf"))
    return logprobs, logprobs.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _keep_nucleus(logprobs, out, stride, top_p, VOCAB: tl.constexpr, BLOCK: tl.constexpr, BITS: tl.constexpr):
    """A program takes one row. Each pass over it finds `BITS` more bits of the last logprob to keep."""
    number = tl.program_id(0).to(tl.int64)
    row, digits = logprobs + number * stride, tl.arange(0, 1 << BITS)
    last, kept = 0, 1.0
    for done in range(0, 31, BITS):
        shift = tl.maximum(31 - BITS - done, 0)
        last = last >> shift >> BITS << BITS << shift  # The last digit may overlap the one before.
        bounds = last + (digits << shift) + ((1 << shift) - 1)
        masses = tl.full([1 << BITS, BLOCK], 0, tl.float32)
        for start in tl.range(0, VOCAB, BLOCK, num_stages=3):
            block, bits = _load(row, start, VOCAB, BLOCK)
            masses += tl.where(bits[None, :] <= bounds[:, None], tl.exp(block)[None, :], 0.0)
        mass = tl.sum(masses, 1)
        digit = tl.minimum(tl.sum((mass < top_p).to(tl.int32), 0), (1 << BITS) - 1)
        last, kept = last + (digit << shift), tl.sum(tl.where(digits == digit, mass, 0.0), 0)
    for start in tl.range(0, VOCAB, BLOCK, num_stages=3):
        block, bits = _load(row, start, VOCAB, BLOCK)
        index = start + tl.arange(0, BLOCK)
        result = tl.where(bits <= last, block - tl.log(kept), float("-inf"))
        tl.store(out + number * VOCAB + index, result, index < VOCAB)


def fused_nucleus(logprobs_RV: Tensor, top_p: float) -> Tensor:
    if logprobs_RV.stride(1) != 1 or logprobs_RV.dtype is not torch.float32:
        raise ValueError("each row of logprobs must be contiguous float32")
    (rows, vocab), out = logprobs_RV.shape, logprobs_RV.new_empty(logprobs_RV.shape)
    # At zero, which a tiny `top_p` rounds to, no mass would be short of it and no token would be kept.
    _keep_nucleus[rows,](
        logprobs_RV, out, logprobs_RV.stride(0), max(top_p, 1e-30), vocab, BLOCK, BITS, num_warps=WARPS
    )
    return out
