"""Calls `attention.c`, which serves sampling and training alike."""

import ctypes
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from ...attention.cached_attention import KvCache, Span
from ...attention.hook import LayerRules
from ...attention.tree import Forest
from .library import Library, require_floats

PARTS = 4
"""As in `attention.c`."""
NO_WINDOW = 1 << 30


class _Pass(ctypes.Structure):
    _fields_ = (("addresses", ctypes.c_void_p * 14), ("sizes", ctypes.c_int64 * 8), ("factors", ctypes.c_float * 2))


class _Rows:
    """The queries of a pass. Row `r` finds the key of position `p` in `slots[tables[r] + p]`."""

    def __init__(
        self, library: Library, slots: np.ndarray, tables: np.ndarray, positions: np.ndarray, trees: np.ndarray
    ) -> None:
        self._functions, self._count, self._tree_count = library.functions, len(positions), len(trees) - 1
        self._arrays = [np.ascontiguousarray(own, np.int64) for own in (slots, tables, positions, trees)]
        self._addresses = [own.ctypes.data for own in self._arrays]
        if slots.min() < 0:
            raise IndexError("a slot is negative")
        self._slot_count = int(slots.max()) + 1

    def attend(self, q: Tensor, k: Tensor, v: Tensor, rules: LayerRules, log_total: Tensor | None = None) -> Tensor:
        out = q.new_empty(self._count, q.shape[1], v.shape[2])
        self._call(self._functions.attend, rules, q.contiguous(), k, v, None, out, log_total, None, None, None)
        return out

    def differentiate(self, q: Tensor, k: Tensor, v: Tensor, rules: LayerRules, *rest: Tensor) -> Tensor:
        dout, out, log_total, dk, dv = rest
        shape = self._count, q.shape[1], v.shape[2]
        for tensor, expected in zip(rest, (shape, shape, shape[:2], k.shape, v.shape), strict=True):
            if not require_floats(tensor, expected[-1]) or tensor.shape != expected:
                raise ValueError(f"expected {tuple(expected)} in attention's gradient, and got {tuple(tensor.shape)}")
        dq = q.new_zeros(PARTS, *q.shape)
        self._call(self._functions.attend_backward, rules, q.contiguous(), k, v, dout, out, log_total, dq, dk, dv)
        return dq[0]

    def _call(self, function: Any, rules: LayerRules, q: Tensor, k: Tensor, v: Tensor, *rest: Tensor | None) -> None:
        (rows, heads, key_size), (_, kv_heads, value_size) = q.shape, v.shape
        least = min(require_floats(k, key_size), require_floats(v, value_size))
        fine = k.shape[1] == kv_heads and heads % kv_heads == 0 and least >= self._slot_count * kv_heads
        if not (fine and require_floats(q, key_size) == self._count * heads):
            raise ValueError(f"cannot attend from {tuple(q.shape)} to {tuple(k.shape)} in {self._count} rows")
        sinks_H = None if rules.sinks_H is None else rules.sinks_H.float().reshape(heads).contiguous()
        window, threads = min(rules.window or NO_WINDOW, NO_WINDOW), torch.get_num_threads()
        arguments = _Pass(
            (*(None if own is None else own.data_ptr() for own in (q, k, v, sinks_H, *rest)), *self._addresses),
            (self._tree_count, rows, heads, kv_heads, key_size, value_size, window, threads),
            (rules.scale or key_size**-0.5, rules.softcap or 0),
        )
        function(ctypes.addressof(arguments))


class SpanAttention:
    """The attention of a sampling pass."""

    def __init__(self, library: Library, cache: KvCache, spans: Sequence[Span], device: torch.device) -> None:
        lengths, counts, gone = np.array([(len(span.slots), span.rows, span.gone) for span in spans]).T
        slots, ends = np.concatenate([span.slots for span in spans], dtype=np.int64), np.cumsum(lengths)
        new = np.arange(counts.sum()) + np.repeat(ends - np.cumsum(counts), counts)
        tables = np.repeat(ends - lengths - gone, counts)
        self._cache, self._new_slots = cache, torch.from_numpy(slots[new])
        self._rows = _Rows(library, slots, tables, new - tables, np.arange(1))
        self._reach = int(min((lengths - counts + 1)[gone > 0], default=NO_WINDOW))

    def __call__(self, layer: nn.Module, q_THD: Tensor, k_THD: Tensor, v_THD: Tensor, rules: LayerRules) -> Tensor:
        if min(rules.window or NO_WINDOW, NO_WINDOW) > self._reach:
            raise IndexError(f"a window of {rules.window} reaches past the {self._reach} tokens that were kept")
        # All writes come first, so a sequence can read a prefix that another computes in this pass.
        return self._rows.attend(q_THD, *self._cache.write(layer, self._new_slots, k_THD, v_THD), rules)


class SliceAttention:
    """The attention of a forest's nodes `start:end`. Keys and values have a row for every node up to `end`."""

    def __init__(self, library: Library, forest: Forest, start: int, end: int) -> None:
        paths: list[np.ndarray] = []
        tables, size, covered = np.empty(end - start, np.int64), 0, start
        # In depth-first order, a path's own nodes are those between the last node of the path before and its own last.
        for path in sorted((path for group in forest.paths for path in group), key=lambda path: path[-1]):
            if (stop := min(path[-1] + 1, end)) > covered:
                paths.append(path[: forest.positions[stop - 1] + 1])
                tables[covered - start : stop - start], size, covered = size, size + len(paths[-1]), stop
        positions = forest.positions[start:end]
        trees = np.union1d(np.flatnonzero(positions == 0), [0, end - start])
        self._rows = _Rows(library, np.concatenate(paths), tables, positions, trees)

    def forward(self, q_THD: Tensor, keys_NHD: Tensor, values_NHD: Tensor, rules: LayerRules) -> tuple[Tensor, Tensor]:
        """The result, and the logarithm of each softmax's denominator."""
        log_total_TH = q_THD.new_empty(q_THD.shape[:2])
        return self._rows.attend(q_THD, keys_NHD, values_NHD, rules, log_total_TH), log_total_TH

    def backward(
        self,
        q: Tensor,
        keys: Tensor,
        values: Tensor,
        out: Tensor,
        log_total: Tensor,
        dout: Tensor,
        dkeys: Tensor,
        dvalues: Tensor,
        rules: LayerRules,
    ) -> Tensor:
        """Adds to `dkeys` and `dvalues`, and returns the gradient of `q`."""
        return self._rows.differentiate(q, keys, values, rules, dout.contiguous(), out, log_total, dkeys, dvalues)


class ForestAttention:
    """The attention of a training pass."""

    def __init__(self, library: Library, forest: Forest, device: torch.device) -> None:
        self._whole = SliceAttention(library, forest, 0, len(forest.tokens))

    def __call__(self, layer: nn.Module, q_THD: Tensor, k_THD: Tensor, v_THD: Tensor, rules: LayerRules) -> Tensor:
        q, k, v = q_THD.contiguous(), k_THD.contiguous(), v_THD.contiguous()
        return cast(Tensor, _Attend.apply(self._whole, rules, q, k, v))  # type: ignore[no-untyped-call]


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, attention: SliceAttention, rules: LayerRules, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out, log_total = attention.forward(q, k, v, rules)
        ctx.attention, ctx.rules = attention, rules
        ctx.save_for_backward(q, k, v, out, log_total)
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[None, None, Tensor, Tensor, Tensor]:
        q, k, v, out, log_total = ctx.saved_tensors
        dk, dv = torch.zeros_like(k), torch.zeros_like(v)
        return None, None, ctx.attention.backward(q, k, v, out, log_total, dout, dk, dv, ctx.rules), dk, dv
