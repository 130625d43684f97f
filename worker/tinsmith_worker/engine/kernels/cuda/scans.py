# mypy: disable-error-code="import-untyped, import-not-found, no-untyped-def, no-untyped-call, untyped-decorator"
"""The scan of recurrent layers: our kernel for one token, and flash-linear-attention's for more."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...recurrent.chunked import Batch, Step, on_copies, without_padding
from ...recurrent.hook import L2_EPS

BLOCK = 4096
"""Values of a state that one program holds."""


@triton.jit
def advance_state(
    q, k, v, g, beta, states, sources, targets, out, eps,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, K_SIZE: tl.constexpr, V_SIZE: tl.constexpr,
    K_BLOCK: tl.constexpr, V_BLOCK: tl.constexpr,
):  # fmt: skip
    """A program takes some columns of one head's state, which do not depend on the other columns."""
    row, head = tl.program_id(0), tl.program_id(1)
    i, j = tl.arange(0, K_BLOCK), tl.program_id(2) * V_BLOCK + tl.arange(0, V_BLOCK)
    own, shared = row * HEADS + head, (row * KEY_HEADS + head // (HEADS // KEY_HEADS)) * K_SIZE + i
    query = tl.load(q + shared, i < K_SIZE, other=0).to(tl.float32)
    key = tl.load(k + shared, i < K_SIZE, other=0).to(tl.float32)
    update = tl.load(v + own * V_SIZE + j, j < V_SIZE, other=0).to(tl.float32)
    places, inside = (head * K_SIZE + i[:, None]) * V_SIZE + j[None, :], (i[:, None] < K_SIZE) & (j[None, :] < V_SIZE)
    state = tl.load(states + tl.load(sources + row) * (HEADS * K_SIZE * V_SIZE) + places, inside, other=0)
    state *= tl.exp(tl.load(g + own).to(tl.float32))
    if beta is not None:
        query /= tl.sqrt((tl.sum(query * query, 0) + eps) * K_SIZE)
        key /= tl.sqrt(tl.sum(key * key, 0) + eps)
        update = tl.load(beta + own).to(tl.float32) * (update - tl.sum(state * key[:, None], 0))
    state += key[:, None] * update[None, :]
    tl.store(states + tl.load(targets + row) * (HEADS * K_SIZE * V_SIZE) + places, state, inside)
    tl.store(out + own * V_SIZE + j, tl.sum(state * query[:, None], 0), j < V_SIZE)


def scan_one_token(batch: Batch, states: Tensor, *inputs: Tensor) -> Tensor:
    """Reads and writes each state once, where it lies. It has no backward pass."""
    q, k, v, g, *beta = (x.contiguous() for x in inputs)
    (_, heads, k_size, v_size), out = states.shape, torch.empty_like(v)
    k_block = triton.next_power_of_2(k_size)
    v_block = min(triton.next_power_of_2(v_size), max(1, BLOCK // k_block))
    advance_state[len(v), heads, -(-v_size // v_block)](
        q, k, v, g, beta[0] if beta else None, states, batch.sources_B, batch.targets_B, out, L2_EPS,
        heads, k.shape[2], k_size, v_size, k_block, v_block,
    )  # fmt: skip
    return out


def library_scan() -> Step:
    """Raises `ImportError` without flash-linear-attention."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from fla.ops.simple_gla import chunk_simple_gla

    def scan(lengths_B: Tensor, state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        q, k, v, g, *beta = without_padding(lengths_B, *inputs)
        q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], dim=2) for x in (q, k))
        options = {"initial_state": state, "output_final_state": True}
        if beta:
            y, state = chunk_gated_delta_rule(q, k, v, g=g, beta=beta[0], use_qk_l2norm_in_kernel=True, **options)
        else:  # Mamba-2 is linear attention with one decay for each head.
            y, state = chunk_simple_gla(q, k, v, g=g, scale=1.0, **options)
        return y, state

    return on_copies(scan)
