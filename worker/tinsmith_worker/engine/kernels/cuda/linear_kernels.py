# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""Kernels for a few rows through linear layers that share their input, with all adapters.

Tuples have an entry for each layer. `sums` is `[SPLITS, count, all layers' outputs]`, and `low` is
`[layers, LOW_SPLITS, count, width]`. Both hold partial sums in float32. Tables are those of `lora_kernels`.
"""

import triton
import triton.language as tl

from .lora_kernels import add_up, load_matrix, read_line, shrink_lines


@triton.jit
def _pick(values, index):
    value = values[0]
    for other in tl.static_range(1, len(values)):
        value = tl.where(index == other, values[other], value)
    return value


@triton.jit
def _locate(block, SIZES: tl.constexpr, SIDE: tl.constexpr):
    """For a block of outputs: its layer, that layer's size, its offset in the layer, and the layer's in `sums`."""
    layer, size, first, before = block * 0, block * 0 + SIZES[0], block * SIDE, block * 0
    for other in tl.static_range(1, len(SIZES)):
        later = first >= size
        first = tl.where(later, first - (SIZES[other - 1] + SIDE - 1) // SIDE * SIDE, first)
        before = tl.where(later, before + SIZES[other - 1], before)
        layer, size = tl.where(later, other, layer), tl.where(later, SIZES[other], size)
    return layer, size, first, before


@triton.jit(do_not_specialize=["count", "lanes"])
def project(
    x, weights, sums, low, table, matrices, count, width, lanes,
    INPUTS: tl.constexpr, SIZES: tl.constexpr, TOTAL: tl.constexpr, BLOCKS: tl.constexpr,
    ROWS: tl.constexpr, SIDE: tl.constexpr, DEPTH: tl.constexpr, SPLITS: tl.constexpr, LOW_SPLITS: tl.constexpr,
):  # fmt: skip
    """The first programs multiply the frozen weights into `sums`. The others compute `low` at the same time."""
    program = tl.program_id(0)
    if program < BLOCKS * SPLITS:
        STEPS: tl.constexpr = (INPUTS + SPLITS * DEPTH - 1) // (SPLITS * DEPTH)
        layer, size, first, before = _locate(program // SPLITS, SIZES, SIDE)
        split, outputs, rows = program % SPLITS, first + tl.arange(0, SIDE)[:, None], tl.arange(0, ROWS)[None, :]
        lines = _pick(weights, layer) + outputs.to(tl.int64) * INPUTS
        # The weights are the left operand, whose side of 64 is what Hopper's tensor cores want.
        total = tl.full([SIDE, ROWS], 0, tl.float32)
        for step in range(STEPS):
            inputs = (split * STEPS + step) * DEPTH + tl.arange(0, DEPTH)
            inside = (outputs < size) & (inputs[None, :] < INPUTS)
            matrix = tl.load(lines + inputs[None, :], inside, other=0.0, eviction_policy="evict_first")
            block = tl.load(x + rows * INPUTS + inputs[:, None], (rows < count) & (inputs[:, None] < INPUTS), other=0.0)
            total = tl.dot(matrix, block, total, input_precision="ieee")
        tl.store(sums + (split * count + rows) * TOTAL + before + outputs, total, (rows < count) & (outputs < size))
    else:
        rest = program - BLOCKS * SPLITS
        part, rest = rest % LOW_SPLITS, rest // LOW_SPLITS
        own, rest = rest % len(SIZES), rest // len(SIZES)
        shrink_lines(
            x, low + own * LOW_SPLITS * count * width, table, tl.load(matrices + own), count, width,
            rest % (width // 16), part, rest // (width // 16), lanes, INPUTS, False, 16, 16, 64, LOW_SPLITS,
        )  # fmt: skip


@triton.jit(do_not_specialize=["count"])
def complete(
    sums, low, biases, results, table, matrices, count, width,
    SIZES: tl.constexpr, TOTAL: tl.constexpr, SIDE: tl.constexpr, SPLITS: tl.constexpr, LOW_SPLITS: tl.constexpr,
):  # fmt: skip
    """`result = sums + bias + scale * low B'`, rounded once. `biases` is None, or all layers' end to end."""
    layer, size, start, before = _locate(tl.program_id(0), SIZES, SIDE)
    outputs = start + tl.arange(0, SIDE)[None, :]
    dtype: tl.constexpr = results[0].dtype.element_ty
    lows, matrix = low + layer * LOW_SPLITS * count * width, tl.load(matrices + layer) + 1
    for number in range(tl.program_id(1), tl.load(table).to(tl.int32), tl.num_programs(1)):
        first, end, rank, scale, base = read_line(table, number, matrix)
        rows = first + tl.arange(0, 16)[:, None]
        wanted = (rows < end) & (outputs < size)
        total = add_up(sums + rows * TOTAL + before + outputs, wanted, count * TOTAL, SPLITS)
        update = tl.full([16, SIDE], 0, tl.float32)
        for done in range(0, rank, 16):
            ranks = done + tl.arange(0, 16)
            block = add_up(lows + rows * width + ranks[None, :], rows < end, count * width, LOW_SPLITS)
            weights = load_matrix(base, ranks[:, None], outputs, rank, size, True).to(dtype)
            update = tl.dot(block.to(dtype), weights, update, input_precision="ieee")
        if biases is not None:
            total += tl.load(biases + before + outputs, outputs < size, other=0.0).to(tl.float32)
        tl.store(_pick(results, layer) + rows * size + outputs, total + update * scale, wanted)
