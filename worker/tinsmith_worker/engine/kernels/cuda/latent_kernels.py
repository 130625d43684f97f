# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""Kernels for MLA's compressed cache, which holds one vector a slot: every head's key, and also its value."""

import triton
import triton.language as tl

from .lora_kernels import matrix_entries, read_line
from .paged_kernels import key_range, mask
from .softmax import LOG2_E, absorb, begin, finish, padded

MAX_GROUP = 16


def head_groups(heads: int) -> int:
    """The number of programs that share a token's heads. All heads at once would not fit in shared memory."""
    return heads // max(size for size in range(1, MAX_GROUP + 1) if heads % size == 0)


@triton.constexpr_function
def front(size):
    """Vectors are read in two blocks, since padding 512 + 64 values to a power of two would nearly double them."""
    return padded(size) // 2 if size > 16 else 16


@triton.jit
def part(base, index, valid, SIZE: tl.constexpr, START: tl.constexpr, WIDTH: tl.constexpr):
    """Pointers to some columns of the vectors `index`, and which of them exist."""
    d = START + tl.arange(0, WIDTH)[None, :]
    return base + index.to(tl.int64)[:, None] * SIZE + d, valid[:, None] & (d < SIZE)


@triton.jit
def load_both(base, index, valid, SIZE: tl.constexpr, FRONT: tl.constexpr, BACK: tl.constexpr):
    first, first_inside = part(base, index, valid, SIZE, 0, FRONT)
    second, second_inside = part(base, index, valid, SIZE, FRONT, BACK)
    return tl.load(first, first_inside, other=0.0), tl.load(second, second_inside, other=0.0)


@triton.jit
def read_latents(
    q, keys, values, sinks, out, log_totals, blocks, slots, scale,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, K_SIZE: tl.constexpr, V_SIZE: tl.constexpr,
    WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, ROWS: tl.constexpr, SIDE: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    """Like `read_cache`, but `KV_HEADS` counts groups of heads that all read the same vectors, each of them once."""
    tl.static_assert(SOFTCAP is None)
    FRONT: tl.constexpr = front(K_SIZE)
    BACK: tl.constexpr = padded(K_SIZE - FRONT)
    line, group, own_part = blocks + tl.program_id(0) * 4, tl.program_id(1), tl.program_id(2)
    count, position = tl.load(line + 1).to(tl.int32), tl.load(line + 2).to(tl.int32)
    own_slots = slots + tl.load(line + 3)
    offsets, heads = tl.arange(0, ROWS) // GROUP, group * GROUP + tl.arange(0, ROWS) % GROUP
    own = (tl.load(line) + offsets) * (KV_HEADS * GROUP) + heads
    q_front, q_back = load_both(q, own, offsets < count, K_SIZE, FRONT, BACK)

    first, end = key_range(position, count, own_part, WINDOW, SIDE, PARTS)
    top, total, mixed_front = begin(sinks, heads, ROWS, FRONT)
    mixed_back = tl.full([ROWS, BACK], 0, tl.float32)
    for start in range(first, end, SIDE):
        columns = start + tl.arange(0, SIDE)
        theirs = tl.load(own_slots + columns, columns < end, other=0)
        k_front, k_back = load_both(keys, theirs, columns < end, K_SIZE, FRONT, BACK)
        scores = tl.dot(q_front, tl.trans(k_front), input_precision="ieee")
        scores = tl.dot(q_back, tl.trans(k_back), scores, input_precision="ieee") * (scale * LOG2_E)
        scores = mask(scores, position + offsets, columns, WINDOW)
        _, _, mixed_back = absorb(top, total, mixed_back, scores, k_back)
        top, total, mixed_front = absorb(top, total, mixed_front, scores, k_front)
    result, log_total = finish(top, total, mixed_front)
    place, inside = part(out, own * PARTS + own_part, offsets < count, K_SIZE, 0, FRONT)
    tl.store(place, result, inside)
    place, inside = part(out, own * PARTS + own_part, offsets < count, K_SIZE, FRONT, BACK)
    tl.store(place, finish(top, total, mixed_back)[0], inside)
    if PARTS > 1:
        tl.store(log_totals + own * PARTS + own_part, log_total, offsets < count)


@triton.jit(do_not_specialize=["a"])
def adapt_heads(
    x, y, table, a,
    HEADS: tl.constexpr, HEAD_ROWS: tl.constexpr, FIRST: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    TRANSPOSED: tl.constexpr, ROWS: tl.constexpr, FEATURES: tl.constexpr,
):  # fmt: skip
    """`y += scale * x A' B'`, or `scale * x B A` if `TRANSPOSED`, where each head has its own rows of B.

    Those begin at `FIRST` among the head's `HEAD_ROWS`. `table` and the matrix number `a` are as in `lora_kernels`.
    """
    head, outputs = tl.program_id(0), tl.program_id(1) * FEATURES + tl.arange(0, FEATURES)[None, :]
    for number in range(tl.program_id(2), tl.load(table).to(tl.int32), tl.num_programs(2)):
        first, end, rank, scale, a_base = read_line(table, number, a)
        b_base = read_line(table, number, a + 1)[4] + (head * HEAD_ROWS + FIRST) * rank
        down = b_base if TRANSPOSED else a_base
        up = a_base if TRANSPOSED else b_base
        if rank > 0:
            rows = (first + tl.arange(0, ROWS)).to(tl.int64)[:, None]
            vectors = rows * HEADS + head
            targets, wanted = y + vectors * OUTPUTS + outputs, (rows < end) & (outputs < OUTPUTS)
            before = tl.load(targets, wanted, other=0.0)
            total = tl.full([ROWS, FEATURES], 0, tl.float32)
            for first_rank in range(0, rank, 16):
                ranks = first_rank + tl.arange(0, 16)
                low = tl.full([ROWS, 16], 0, tl.float32)
                for start in range(0, INPUTS, FEATURES):
                    d = start + tl.arange(0, FEATURES)
                    block = tl.load(x + vectors * INPUTS + d[None, :], (rows < end) & (d < INPUTS), other=0.0)
                    entries, inside = matrix_entries(down, ranks[None, :], d[:, None], rank, INPUTS, TRANSPOSED)
                    weights = tl.load(entries, inside, other=0.0).to(block.dtype)
                    low = tl.dot(block, weights, low, input_precision="ieee")
                entries, inside = matrix_entries(up, ranks[:, None], outputs, rank, OUTPUTS, not TRANSPOSED)
                weights = tl.load(entries, inside, other=0.0).to(before.dtype)
                total = tl.dot(low.to(before.dtype), weights, total, input_precision="ieee")
            tl.store(targets, before.to(tl.float32) + total * scale, wanted)
