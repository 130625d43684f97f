# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""Kernels that write and read the KV cache, which is contiguous `[slots, heads, size]`."""

import triton
import triton.language as tl

from .softmax import LOG2_E, absorb, begin, finish, load_vectors, padded, score, store_vectors


@triton.jit(do_not_specialize=["count"])
def write_cache(
    k, v, keys, values, targets, count,
    KV_HEADS: tl.constexpr, K_SIZE: tl.constexpr, V_SIZE: tl.constexpr, VECTORS: tl.constexpr,
):  # fmt: skip
    """Row `i` goes to slot `targets[i]`, or nowhere if that is negative."""
    index = tl.program_id(0) * VECTORS + tl.arange(0, VECTORS)
    slots = tl.load(targets + index // KV_HEADS, index < count * KV_HEADS, other=-1)
    place = slots * KV_HEADS + index % KV_HEADS
    store_vectors(keys, place, slots >= 0, load_vectors(k, index, slots >= 0, K_SIZE), K_SIZE)
    store_vectors(values, place, slots >= 0, load_vectors(v, index, slots >= 0, V_SIZE), V_SIZE)


@triton.jit
def key_range(position, count, part, WINDOW: tl.constexpr, SIDE: tl.constexpr, PARTS: tl.constexpr):
    """One part's share of the keys that `count` queries from `position` on can see."""
    first, end = position * 0, position + count
    if WINDOW is not None:
        first = tl.maximum(position - WINDOW + 1, 0)
    if PARTS > 1:
        share = (end - first + PARTS * SIDE - 1) // (PARTS * SIDE) * SIDE
        first += part * share
        end = tl.minimum(end, first + share)
    return first, end


@triton.jit
def mask(scores, positions, columns, WINDOW: tl.constexpr):
    distances = positions[:, None] - columns[None, :]
    visible = distances >= 0
    if WINDOW is not None:
        visible = visible & (distances < WINDOW)
    return tl.where(visible, scores, float("-inf"))


@triton.jit
def read_cache(
    q, keys, values, sinks, out, log_totals, blocks, slots, scale,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, K_SIZE: tl.constexpr, V_SIZE: tl.constexpr,
    WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, ROWS: tl.constexpr, SIDE: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    """A program takes queries of one sequence, in all heads that share a KV head, and one part of their keys.

    It reads no slot but that sequence's, so another's NaN cannot reach it. A line of `blocks` holds the
    first query's row, the number of queries, the first one's position and the sequence's start in `slots`.
    With several parts, `out` is `[rows, heads, parts, size]`, and sinks are left to `join_parts`.
    """
    line, kv_head, part = blocks + tl.program_id(0) * 4, tl.program_id(1), tl.program_id(2)
    count, position = tl.load(line + 1).to(tl.int32), tl.load(line + 2).to(tl.int32)
    own_slots = slots + tl.load(line + 3)
    offsets, heads = tl.arange(0, ROWS) // GROUP, kv_head * GROUP + tl.arange(0, ROWS) % GROUP
    own = (tl.load(line) + offsets) * (KV_HEADS * GROUP) + heads
    queries = load_vectors(q, own, offsets < count, K_SIZE)

    first, end = key_range(position, count, part, WINDOW, SIDE, PARTS)
    top, total, mixed = begin(sinks, heads, ROWS, V_SIZE)
    for start in range(first, end, SIDE):
        columns = start + tl.arange(0, SIDE)
        theirs = tl.load(own_slots + columns, columns < end, other=0) * KV_HEADS + kv_head
        scores = score(queries, load_vectors(keys, theirs, columns < end, K_SIZE), scale, SOFTCAP)
        scores = mask(scores, position + offsets, columns, WINDOW)
        vectors = load_vectors(values, theirs, columns < end, V_SIZE)
        top, total, mixed = absorb(top, total, mixed, scores, vectors)
    result, log_total = finish(top, total, mixed)
    store_vectors(out, own * PARTS + part, offsets < count, result, V_SIZE)
    if PARTS > 1:
        tl.store(log_totals + own * PARTS + part, log_total, offsets < count)


@triton.jit
def join_parts(parts, log_totals, sinks, out, HEADS: tl.constexpr, V_SIZE: tl.constexpr, PARTS: tl.constexpr):
    """Weighs each part of one row and head by its share of the softmax's denominator."""
    own = tl.program_id(0)
    index = own * PARTS + tl.arange(0, PARTS)
    logs = tl.load(log_totals + index)
    top = tl.max(logs, 0)
    weights = tl.exp2(logs - top)
    total = tl.sum(weights, 0)
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + own % HEADS).to(tl.float32) * LOG2_E - top)
    mixed = tl.sum(load_vectors(parts, index, index >= 0, V_SIZE) * weights[:, None], 0)
    d = tl.arange(0, padded(V_SIZE))
    tl.store(out + own * V_SIZE + d, mixed / total, d < V_SIZE)
