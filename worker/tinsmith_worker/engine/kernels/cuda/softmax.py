# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""Online softmax over one block of keys at a time, shared by the tree and paged attention kernels.

Scores and logarithms are to base 2, which is what a GPU raises to a power in one instruction.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ...attention.hook import LayerRules

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.constexpr_function
def padded(size):
    """The side of a block that holds `size`: a power of two, and enough for a tensor core."""
    return max(16, 1 << (size - 1).bit_length())


@triton.jit
def load_vectors(base, index, valid, SIZE: tl.constexpr):
    """Vectors `index` of a `[*, SIZE]` tensor. The rest of the block is zero and is not read."""
    d = tl.arange(0, padded(SIZE))[None, :]
    return tl.load(base + index.to(tl.int64)[:, None] * SIZE + d, valid[:, None] & (d < SIZE), other=0.0)


@triton.jit
def store_vectors(base, index, valid, block, SIZE: tl.constexpr):
    d = tl.arange(0, padded(SIZE))[None, :]
    tl.store(base + index.to(tl.int64)[:, None] * SIZE + d, block, valid[:, None] & (d < SIZE))


@triton.jit
def score(left, right, scale, SOFTCAP: tl.constexpr):
    # "ieee" keeps float32 models from being rounded to TF32. It does not affect 16-bit operands.
    scores = tl.dot(left, tl.trans(right), input_precision="ieee") * (scale * LOG2_E)
    if SOFTCAP is not None:
        scores = (SOFTCAP * LOG2_E) * (2 / (1 + tl.exp2(scores * (-2 / SOFTCAP))) - 1)
    return scores


@triton.jit
def begin(sinks, heads, ROWS: tl.constexpr, V_SIZE: tl.constexpr):
    """Each row's top score, its sum of weights and its weighted values, before any key."""
    # Finite, so that a block in which a row sees no key does not compute infinity minus infinity.
    top = tl.full([ROWS], -1e30, tl.float32)
    total = tl.full([ROWS], 0, tl.float32)
    if sinks is not None:  # A sink is a key that every row sees, and whose value is zero.
        top = tl.maximum(top, tl.load(sinks + heads).to(tl.float32) * LOG2_E)
        total += 1
    return top, total, tl.full([ROWS, padded(V_SIZE)], 0, tl.float32)


@triton.jit
def absorb(top, total, mixed, scores, values):
    """A key that a row does not see has the score minus infinity."""
    new_top = tl.maximum(top, tl.max(scores, 1))
    weights = tl.exp2(scores - new_top[:, None])
    fade = tl.exp2(top - new_top)
    mixed = tl.dot(weights.to(values.dtype), values, mixed * fade[:, None], input_precision="ieee")
    return new_top, total * fade + tl.sum(weights, 1), mixed


@triton.jit
def finish(top, total, mixed):
    """The output, and the logarithm of the softmax's denominator. A row that saw nothing gives zeros."""
    total = tl.where(total == 0, 1.0, total)
    return mixed / total[:, None], top + tl.log2(total)


def layer_constants(q_THD: Tensor, v_THD: Tensor, rules: LayerRules) -> dict[str, Any]:
    return {
        "scale": float(rules.scale or q_THD.shape[2] ** -0.5),
        "KV_HEADS": v_THD.shape[1],
        "GROUP": q_THD.shape[1] // v_THD.shape[1],
        "K_SIZE": q_THD.shape[2],
        "V_SIZE": v_THD.shape[2],
        "WINDOW": rules.window,
        "SOFTCAP": rules.softcap,
    }
