# mypy: disable-error-code="import-untyped, no-untyped-def, no-untyped-call, untyped-decorator"
"""Kernels for attention over a forest. A program takes one head of `OWN` nodes, and visits the others in `STEP`s.

`runs` holds pairs: the first and the end of a range of nodes to visit. A line of `lines` has a block's first node,
three indices of pairs, which bound the runs that it sees whole and then those that need a mask, and its group's end.
Vectors are contiguous `[nodes, heads, size]`, and `log_totals` and `means` are `[heads, nodes]`.
"""

import triton
import triton.language as tl

from .softmax import LOG2_E, absorb, begin, finish, load_vectors, padded, score, store_vectors


@triton.jit
def _read(table, index):
    return tl.load(table + index).to(tl.int32)


@triton.jit
def _mask(scores, queries, keys, ends, positions, end, WINDOW: tl.constexpr):
    """Of `queries` and `keys`, one is a column and one a row. Nodes past `end` see nothing and are not seen."""
    visible = (keys <= queries) & (queries < tl.load(ends + keys, keys < end, other=0).to(tl.int32))
    if WINDOW is not None:
        query_positions = tl.load(positions + queries, queries < end, other=0).to(tl.int32)
        key_positions = tl.load(positions + keys, keys < end, other=0).to(tl.int32)
        visible = visible & (query_positions - key_positions < WINDOW)
    return tl.where(visible, scores, float("-inf"))


@triton.jit
def _through_softmax(scores, weights, dweights, mean_dweight, SOFTCAP: tl.constexpr):
    dscores = weights * (dweights - mean_dweight)
    if SOFTCAP is not None:
        dscores *= 1 - scores * scores * (1 / (SOFTCAP * LOG2_E * SOFTCAP * LOG2_E))
    return dscores


@triton.jit(do_not_specialize=["count"])
def tree_forward(
    q, k, v, sinks, out, log_totals, lines, runs, ends, positions, count, scale,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, K_SIZE: tl.constexpr, V_SIZE: tl.constexpr,
    WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    head, line = tl.program_id(0), lines + tl.program_id(1) * 5
    rows, end = _read(line, 0) + tl.arange(0, OWN), _read(line, 4)
    own = rows * (KV_HEADS * GROUP) + head
    queries = load_vectors(q, own, rows < end, K_SIZE)
    top, total, mixed = begin(sinks, head, OWN, V_SIZE)
    for masked in tl.static_range(2):
        for run in range(_read(line, 1 + masked), _read(line, 2 + masked)):
            for start in range(_read(runs, 2 * run), _read(runs, 2 * run + 1), STEP):
                columns = start + tl.arange(0, STEP)
                theirs = columns * KV_HEADS + head // GROUP
                scores = score(queries, load_vectors(k, theirs, columns < end, K_SIZE), scale, SOFTCAP)
                if masked:
                    scores = _mask(scores, rows[:, None], columns[None, :], ends, positions, end, WINDOW)
                top, total, mixed = absorb(top, total, mixed, scores, load_vectors(v, theirs, columns < end, V_SIZE))
    result, log_total = finish(top, total, mixed)
    store_vectors(out, own, rows < end, result, V_SIZE)
    tl.store(log_totals + head * count + rows, log_total, rows < end)


@triton.jit(do_not_specialize=["count"])
def tree_backward_queries(
    q, k, v, dout, log_totals, means, out, dq, lines, runs, ends, positions, count, scale,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, K_SIZE: tl.constexpr, V_SIZE: tl.constexpr,
    WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Also leaves in `means` each row's expected weight gradient, which `tree_backward_keys` needs."""
    head, line = tl.program_id(0), lines + tl.program_id(1) * 5
    rows, end = _read(line, 0) + tl.arange(0, OWN), _read(line, 4)
    own = rows * (KV_HEADS * GROUP) + head
    queries = load_vectors(q, own, rows < end, K_SIZE)
    dresult = load_vectors(dout, own, rows < end, V_SIZE)
    mean = tl.sum(dresult.to(tl.float32) * load_vectors(out, own, rows < end, V_SIZE).to(tl.float32), 1)
    tl.store(means + head * count + rows, mean, rows < end)
    log_total = tl.load(log_totals + head * count + rows, rows < end, other=0.0)
    dqueries = tl.full([OWN, padded(K_SIZE)], 0, tl.float32)
    for masked in tl.static_range(2):
        for run in range(_read(line, 1 + masked), _read(line, 2 + masked)):
            for start in range(_read(runs, 2 * run), _read(runs, 2 * run + 1), STEP):
                columns = start + tl.arange(0, STEP)
                theirs = columns * KV_HEADS + head // GROUP
                keys = load_vectors(k, theirs, columns < end, K_SIZE)
                values = load_vectors(v, theirs, columns < end, V_SIZE)
                scores = score(queries, keys, scale, SOFTCAP)
                dweights = tl.dot(dresult, tl.trans(values), input_precision="ieee")
                logs = scores - log_total[:, None]
                if masked:
                    logs = _mask(logs, rows[:, None], columns[None, :], ends, positions, end, WINDOW)
                dscores = _through_softmax(scores, tl.exp2(logs), dweights, mean[:, None], SOFTCAP)
                dqueries = tl.dot(dscores.to(keys.dtype), keys, dqueries, input_precision="ieee")
    store_vectors(dq, own, rows < end, dqueries * scale, K_SIZE)


@triton.jit(do_not_specialize=["count"])
def tree_backward_keys(
    q, k, v, dout, log_totals, means, dk, dv, lines, runs, ends, positions, count, scale,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, K_SIZE: tl.constexpr, V_SIZE: tl.constexpr,
    WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """One program sums over all queries and heads that see its keys, so there are no atomics to reorder a sum."""
    kv_head, line = tl.program_id(0), lines + tl.program_id(1) * 5
    rows, end = _read(line, 0) + tl.arange(0, OWN), _read(line, 4)
    own = rows * KV_HEADS + kv_head
    keys = load_vectors(k, own, rows < end, K_SIZE)
    values = load_vectors(v, own, rows < end, V_SIZE)
    dkeys = tl.full([OWN, padded(K_SIZE)], 0, tl.float32)
    dvalues = tl.full([OWN, padded(V_SIZE)], 0, tl.float32)
    for masked in tl.static_range(2):
        for run in range(_read(line, 1 + masked), _read(line, 2 + masked)):
            first = _read(runs, 2 * run)
            for step in range((_read(runs, 2 * run + 1) - first) // STEP * GROUP):
                columns, head = first + step // GROUP * STEP + tl.arange(0, STEP), kv_head * GROUP + step % GROUP
                theirs = columns * (KV_HEADS * GROUP) + head
                queries = load_vectors(q, theirs, columns < end, K_SIZE)
                dresult = load_vectors(dout, theirs, columns < end, V_SIZE)
                scores = score(keys, queries, scale, SOFTCAP)
                logs = scores - tl.load(log_totals + head * count + columns, columns < end, other=0.0)[None, :]
                if masked:
                    logs = _mask(logs, columns[None, :], rows[:, None], ends, positions, end, WINDOW)
                weights = tl.exp2(logs)
                dvalues = tl.dot(weights.to(dresult.dtype), dresult, dvalues, input_precision="ieee")
                mean = tl.load(means + head * count + columns, columns < end, other=0.0)
                dweights = tl.dot(values, tl.trans(dresult), input_precision="ieee")
                dscores = _through_softmax(scores, weights, dweights, mean[None, :], SOFTCAP)
                dkeys = tl.dot(dscores.to(queries.dtype), queries, dkeys, input_precision="ieee")
    store_vectors(dk, own, rows < end, dkeys * scale, K_SIZE)
    store_vectors(dv, own, rows < end, dvalues, V_SIZE)
