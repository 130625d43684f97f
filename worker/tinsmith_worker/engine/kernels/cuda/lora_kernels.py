# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""Kernels for the products of many adapters at once. They read each adapter where it lies, by its address.

A table starts with its number of lines, in a line of its own. A line gives a range of rows and its adapter.
`matrix` is twice a site's number for its A, `[rank, SIZE]`, and one more for its B, `[SIZE, rank]`.
Adapters are rounded to the activations' dtype as they are read, for the tensor cores. Sums are float32.
`low` is `[SPLITS, count, width]`: each row in its adapter's rank, as partial sums.
"""

import triton
import triton.language as tl

FIELDS = tl.constexpr(6)
"""First row, end row, the highest rank, the scale's float32 bits, the flat tensor's address, and the address of each
matrix's offset and rank."""


@triton.jit
def read_line(table, number, matrix):
    """The rank is zero where the rows have no adapter, or it lacks this site."""
    line = table + (number + 1) * FIELDS
    adapted = tl.load(line + 2) > 0
    place = tl.load(line + 5).to(tl.pointer_type(tl.int64)) + 2 * matrix
    offset, rank = tl.load(place, adapted, other=0), tl.load(place + 1, adapted, other=0).to(tl.int32)
    scale = tl.load(line + 3).to(tl.int32).to(tl.float32, bitcast=True)
    base = tl.load(line + 4).to(tl.pointer_type(tl.float32)) + offset
    return tl.load(line).to(tl.int32), tl.load(line + 1).to(tl.int32), rank, scale, base


@triton.jit
def matrix_entries(base, ranks, features, rank, size, IS_B: tl.constexpr):
    """Pointers into an A or a B, and which of them lie inside it."""
    offsets = features * rank + ranks if IS_B else ranks * size + features
    return base + offsets, (ranks < rank) & (features < size)


@triton.jit
def is_aligned(base, rank, size, IS_B: tl.constexpr):
    """Whether each row of the matrix begins at a multiple of 16 bytes, so that a thread can load that many at once."""
    return (base.to(tl.int64) % 16 == 0) & ((rank if IS_B else size) % 4 == 0)


@triton.jit
def load_entries(base, ranks, features, rank, size, IS_B: tl.constexpr, ALIGNED: tl.constexpr):
    if ALIGNED:  # This changes no value, and tells the compiler what `is_aligned` found.
        base = tl.multiple_of((base.to(tl.int64) // 16 * 16).to(tl.pointer_type(tl.float32)), 16)
        if IS_B:
            rank = rank // 4 * 4
    entries, inside = matrix_entries(base, ranks, features, rank, size, IS_B)
    return tl.load(entries, inside, other=0.0)


@triton.jit
def load_matrix(base, ranks, features, rank, size, IS_B: tl.constexpr):
    if is_aligned(base, rank, size, IS_B):
        block = load_entries(base, ranks, features, rank, size, IS_B, True)
    else:
        block = load_entries(base, ranks, features, rank, size, IS_B, False)
    return block


@triton.jit
def add_up(parts, wanted, stride, SPLITS: tl.constexpr):
    total = tl.load(parts, wanted, other=0.0)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(parts + split * stride, wanted, other=0.0)
    return total


@triton.jit(do_not_specialize=["matrix", "count"])
def shrink(
    x, low, table, matrix, count, width,
    SIZE: tl.constexpr, IS_B: tl.constexpr, ROWS: tl.constexpr, RANKS: tl.constexpr, FEATURES: tl.constexpr,
    SPLITS: tl.constexpr,
):  # fmt: skip
    """`low = x A'`, or `x B`. A line has at most `ROWS` rows."""
    shrink_lines(
        x, low, table, matrix, count, width, tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2),
        SIZE, IS_B, ROWS, RANKS, FEATURES, SPLITS,
    )  # fmt: skip


@triton.jit
def shrink_lines(
    x, low, table, matrix, count, width, rank_block, split, lane, lanes,
    SIZE: tl.constexpr, IS_B: tl.constexpr, ROWS: tl.constexpr, RANKS: tl.constexpr, FEATURES: tl.constexpr,
    SPLITS: tl.constexpr,
):  # fmt: skip
    ranks = rank_block * RANKS + tl.arange(0, RANKS)
    STEPS: tl.constexpr = (SIZE + SPLITS * FEATURES - 1) // (SPLITS * FEATURES)
    # The line count is read on the device, because a CUDA graph's grid size is fixed.
    for number in range(lane, tl.load(table).to(tl.int32), lanes):
        first, end, rank, _, base = read_line(table, number, matrix)
        if rank_block * RANKS < rank:
            rows = (first + tl.arange(0, ROWS)).to(tl.int64)[:, None]
            total = tl.full([ROWS, RANKS], 0, tl.float32)
            # A loop for each kind of load, since a branch inside one would keep it from fetching ahead.
            for aligned in tl.static_range(2):
                if is_aligned(base, rank, SIZE, IS_B) == aligned:
                    for step in range(STEPS):
                        features = (split * STEPS + step) * FEATURES + tl.arange(0, FEATURES)
                        inside = (rows < end) & (features < SIZE)
                        block = tl.load(x + rows * SIZE + features[None, :], inside, other=0.0)
                        weights = load_entries(base, ranks[None, :], features[:, None], rank, SIZE, IS_B, aligned)
                        total = tl.dot(block, weights.to(block.dtype), total, input_precision="ieee")
            tl.store(low + (split * count + rows) * width + ranks[None, :], total, rows < end)


@triton.jit(do_not_specialize=["matrix", "count"])
def expand(
    low, summed, y, table, matrix, count, width,
    SIZE: tl.constexpr, IS_B: tl.constexpr, ROWS: tl.constexpr, RANKS: tl.constexpr, FEATURES: tl.constexpr,
    SPLITS: tl.constexpr, STEPS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """`y += scale * low B'`, or `scale * low A`. A program takes `STEPS` blocks of features of a line's `ROWS` rows.

    `summed`, `[count, width]`, gets `low` with its splits added up.
    """
    # The outer loops mostly run once, and addresses that were lifted out of them would only fill the registers.
    for number in tl.range(tl.program_id(1), tl.load(table).to(tl.int32), tl.num_programs(1), disable_licm=True):
        first, end, rank, scale, base = read_line(table, number, matrix)
        rows = (first + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        for start in tl.range(0, rank, RANKS, disable_licm=True):
            ranks = start + tl.arange(0, RANKS)
            places, inside = rows * width + ranks[None, :], (rows < end) & (ranks[None, :] < (rank + 15) // 16 * 16)
            block = add_up(low + places, inside, count * width, SPLITS).to(summed.dtype.element_ty)
            tl.store(summed + places, block, inside & (tl.program_id(0) == 0))
            for aligned in tl.static_range(2):
                if is_aligned(base, rank, SIZE, IS_B) == aligned:
                    for step in tl.range(STEPS, num_stages=STAGES):
                        features = (tl.program_id(0) * STEPS + step) * FEATURES + tl.arange(0, FEATURES)[None, :]
                        targets, wanted = y + rows * SIZE + features, (rows < end) & (features < SIZE)
                        before = tl.load(targets, wanted, other=0.0)
                        weights = load_entries(base, ranks[:, None], features, rank, SIZE, IS_B, aligned)
                        update = tl.dot(block, weights.to(block.dtype), input_precision="ieee")
                        tl.store(targets, before.to(tl.float32) + update * scale, wanted)
            tl.debug_barrier()  # Further ranks read what other threads have just written.


@triton.jit(do_not_specialize=["matrix"])
def add_gradient(
    x, low, table, matrix, width,
    SIZE: tl.constexpr, IS_B: tl.constexpr, ROWS: tl.constexpr, RANKS: tl.constexpr, FEATURES: tl.constexpr,
):  # fmt: skip
    """`matrix += scale * x' low`, where a line is a whole route with its gradient and `low` is summed.

    One program owns each entry, so there are no atomics, and a replay repeats the sum bit for bit.
    """
    ranks = tl.program_id(0) * RANKS + tl.arange(0, RANKS)[None, :]
    features = tl.program_id(1) * FEATURES + tl.arange(0, FEATURES)
    first, end, rank, scale, base = read_line(table, tl.program_id(2), matrix)
    if tl.program_id(0) * RANKS < rank:
        total = tl.full([FEATURES, RANKS], 0, tl.float32)
        for start in range(first, end, ROWS):
            rows = (start + tl.arange(0, ROWS)).to(tl.int64)[:, None]
            block = tl.load(x + rows * SIZE + features[None, :], (rows < end) & (features < SIZE), other=0.0)
            lows = tl.load(low + rows * width + ranks, rows < end, other=0.0)
            total = tl.dot(tl.trans(block), lows, total, input_precision="ieee")
        entries, inside = matrix_entries(base, ranks, features[:, None], rank, SIZE, IS_B)
        tl.store(entries, tl.load(entries, inside, other=0.0) + total * scale, inside)
