# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""Kernels for one projection of all experts. A pair is a token and one of its `TOP` experts.

Activations have a row for each pair, sorted by expert, and rows `starts[g] : ends[g]` belong to matrix `g`.
Both sides of a product are rounded to `DTYPE`, for the tensor cores. Sums are float32.
"""

import triton
import triton.language as tl

from .lora_kernels import matrix_entries, read_line


@triton.jit
def expert_product(
    y, x, matrices, starts, ends, scale,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    STRIDE: tl.constexpr, INPUT_STRIDE: tl.constexpr, OUTPUT_STRIDE: tl.constexpr, ADD: tl.constexpr,
    DTYPE: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """`y = scale * x M`, or `y += ...`. A matrix with no rows is not read."""
    outputs, group = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :], tl.program_id(2).to(tl.int64)
    first, end = tl.load(starts + group).to(tl.int32), tl.load(ends + group).to(tl.int32)
    for start in range(first + tl.program_id(1) * ROWS, end, tl.num_programs(1) * ROWS):
        rows = (start + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        total = tl.full([ROWS, COLUMNS], 0, tl.float32)
        for step in range(0, INPUTS, DEPTH):
            inputs = step + tl.arange(0, DEPTH)
            block = tl.load(x + rows * INPUTS + inputs[None, :], (rows < end) & (inputs < INPUTS), other=0.0)
            entries = matrices + group * STRIDE + outputs * OUTPUT_STRIDE + inputs[:, None] * INPUT_STRIDE
            matrix = tl.load(entries, (outputs < OUTPUTS) & (inputs[:, None] < INPUTS), other=0.0)
            total = tl.dot(block.to(DTYPE), matrix.to(DTYPE), total, input_precision="ieee")
        targets, wanted = y + rows * OUTPUTS + outputs, (rows < end) & (outputs < OUTPUTS)
        total *= scale
        if ADD:
            total += tl.load(targets, wanted, other=0.0).to(tl.float32)
        tl.store(targets, total, wanted)


@triton.jit
def expert_outer(
    matrices, left, right, starts, ends, scale,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
    DTYPE: tl.constexpr, ROWS: tl.constexpr, DOWN: tl.constexpr, ACROSS: tl.constexpr,
):  # fmt: skip
    """`M += scale * left' right`. One program owns each entry, so a replay repeats the sum bit for bit."""
    down, across = tl.program_id(0) * DOWN + tl.arange(0, DOWN), tl.program_id(1) * ACROSS + tl.arange(0, ACROSS)
    group = tl.program_id(2).to(tl.int64)
    first, end = tl.load(starts + group).to(tl.int32), tl.load(ends + group).to(tl.int32)
    if first < end:
        total = tl.full([DOWN, ACROSS], 0, tl.float32)
        for start in range(first, end, ROWS):
            rows = (start + tl.arange(0, ROWS)).to(tl.int64)[:, None]
            lefts = tl.load(left + rows * HEIGHT + down[None, :], (rows < end) & (down < HEIGHT), other=0.0)
            rights = tl.load(right + rows * WIDTH + across[None, :], (rows < end) & (across < WIDTH), other=0.0)
            total = tl.dot(tl.trans(lefts.to(DTYPE)), rights.to(DTYPE), total, input_precision="ieee")
        entries = matrices + (group * HEIGHT + down[:, None]) * WIDTH + across[None, :]
        inside = (down[:, None] < HEIGHT) & (across[None, :] < WIDTH)
        tl.store(entries, tl.load(entries, inside, other=0.0) + total * scale, inside)


@triton.jit(do_not_specialize=["matrix"])
def expert_shrink(
    x, low, places, experts, table, matrix, width,
    SIZE: tl.constexpr, TOP: tl.constexpr, RANKS: tl.constexpr, FEATURES: tl.constexpr,
):  # fmt: skip
    """`low = x A'`, a pair at a time, since in a decode step few pairs share both an adapter and an expert."""
    ranks = tl.program_id(2) * RANKS + tl.arange(0, RANKS)
    for number in range(tl.program_id(1), tl.load(table).to(tl.int32), tl.num_programs(1)):
        first, end, rank, _, base = read_line(table, number, matrix)
        pair = first.to(tl.int64) * TOP + tl.program_id(0)
        if (pair < end * TOP) & (tl.program_id(2) * RANKS < rank):
            row = tl.load(places + pair)
            own = base + tl.load(experts + row) * rank * SIZE
            total = tl.full([RANKS, FEATURES], 0, tl.float32)
            for start in range(0, SIZE, FEATURES):
                features = start + tl.arange(0, FEATURES)[None, :]
                entries, inside = matrix_entries(own, ranks[:, None], features, rank, SIZE, False)
                values = tl.load(x + row * SIZE + features, features < SIZE, other=0.0)
                total += tl.load(entries, inside, other=0.0) * values.to(tl.float32)
            tl.store(low + pair * width + ranks, tl.sum(total, 1))


@triton.jit(do_not_specialize=["matrix"])
def expert_expand(
    low, y, places, experts, table, matrix, width,
    SIZE: tl.constexpr, TOP: tl.constexpr, RANKS: tl.constexpr, FEATURES: tl.constexpr,
):  # fmt: skip
    """`y += scale * low B'`, a pair at a time."""
    features = tl.program_id(2) * FEATURES + tl.arange(0, FEATURES)
    for number in range(tl.program_id(1), tl.load(table).to(tl.int32), tl.num_programs(1)):
        first, end, rank, scale, base = read_line(table, number, matrix)
        pair = first.to(tl.int64) * TOP + tl.program_id(0)
        if (pair < end * TOP) & (rank > 0):
            row = tl.load(places + pair)
            own = base + tl.load(experts + row) * rank * SIZE
            total = tl.full([FEATURES, RANKS], 0, tl.float32)
            for start in range(0, rank, RANKS):
                ranks = start + tl.arange(0, RANKS)[None, :]
                entries, inside = matrix_entries(own, ranks, features[:, None], rank, SIZE, True)
                total += tl.load(entries, inside, other=0.0) * tl.load(low + pair * width + ranks)
            targets = y + row * SIZE + features
            before = tl.load(targets, features < SIZE, other=0.0).to(tl.float32)
            tl.store(targets, before + tl.sum(total, 1) * scale, features < SIZE)
