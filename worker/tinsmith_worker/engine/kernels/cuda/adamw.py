# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""AdamW in two launches. The first makes the new weights, and if nothing overflows the second advances the moments."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...lora.optimizer import Factors

BLOCK = 1024


@triton.jit
def _adamw(
    weights, gradient, exp_avg, exp_avg_sq, new_weights, overflows, count,
    clip, avg_rate, beta2, avg_sq_rate, root_correction, eps, step_size, decay,
    ADVANCE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = index < count
    g = tl.load(gradient + index, inside, other=0.0) * clip
    avg = tl.load(exp_avg + index, inside, other=0.0)
    avg += (g - avg) * avg_rate
    avg_sq = tl.load(exp_avg_sq + index, inside, other=0.0) * beta2 + g * avg_sq_rate * g
    if ADVANCE:
        tl.store(exp_avg + index, avg, inside)
        tl.store(exp_avg_sq + index, avg_sq, inside)
    else:
        update = tl.div_rn(avg, tl.sqrt_rn(avg_sq) / root_correction + eps) * step_size
        result = tl.load(weights + index, inside, other=0.0) * decay - update
        tl.store(new_weights + index, result, inside)
        finite = (tl.abs(result) < float("inf")) & (avg_sq < float("inf"))
        tl.store(overflows + tl.program_id(0), tl.max(tl.where(inside & ~finite, 1, 0), 0))


def fused_update(
    weights: Tensor, gradient: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, factors: Factors
) -> Tensor | None:
    if not (exp_avg.is_contiguous() and exp_avg_sq.is_contiguous()):
        raise ValueError("the optimizer's moments must be contiguous")
    new_weights = weights.new_empty(len(weights))
    overflows = weights.new_empty(-(-len(weights) // BLOCK), dtype=torch.int32)
    tensors = weights.contiguous(), gradient.contiguous(), exp_avg, exp_avg_sq, new_weights, overflows
    # Round to float32 here, so that a factor that is too large becomes infinity, as in the plain step.
    rounded = torch.tensor(factors, dtype=torch.float64, device="cpu").float().tolist()
    _adamw[len(overflows),](*tensors, len(weights), *rounded, False, BLOCK)
    if overflows.any():
        return None
    _adamw[len(overflows),](*tensors, len(weights), *rounded, True, BLOCK)
    return new_weights
