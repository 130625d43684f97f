"""Calls `recurrent.c` for the recurrent layers of any pass. Cached states are advanced where they lie."""

import ctypes
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...attention.cached_attention import RESERVED_STATES, KvCache
from ...recurrent.carry import Carry
from ...recurrent.chunked import Scans
from ...recurrent.hook import Recurrence
from ...recurrent.segments import Segment, slot_count
from .library import Library, require_floats

ANCHOR = 64
"""As in `recurrent.c`."""
MAX_STATE = 1 << 17
"""Floats in one head's state, which must fit a thread's stack."""


class TokenRecurrence:
    def __init__(
        self, library: Library, segments: Sequence[Segment], slots: KvCache | Carry | None, device: torch.device
    ) -> None:
        self._library, self.segments, self._device = library, segments, device
        self._rows, count = sum(segment.rows for segment in segments), slot_count(segments)
        self._slots = slots or Carry(count)
        self._tables = torch.tensor(segments, dtype=torch.int64), torch.from_numpy(_independent_groups(segments))
        room = self._slots.slots if isinstance(self._slots, Carry) else RESERVED_STATES + self._slots.sizes[2]
        if count > room:
            raise IndexError(f"a state lies outside the {room} slots")

    def convolve(self, layer: Hashable, x_TC: Tensor, weight_CW: Tensor, bias_C: Tensor | None, silu: bool) -> Tensor:
        x_TC, (channels, width) = x_TC.contiguous(), weight_CW.shape
        if require_floats(x_TC, channels) != self._rows:
            raise ValueError(f"cannot convolve {tuple(x_TC.shape)} over {self._rows} rows")
        weights = weight_CW.float().T.contiguous(), None if bias_C is None else bias_C.float().contiguous()
        states = self.states(layer, (width - 1, channels))
        y_TC = _Convolve.apply(self, layer, states, silu, x_TC, *weights)  # type: ignore[no-untyped-call]
        return self._handed_on(layer, states, y_TC)

    def scan(
        self, layer: Hashable, q_THK: Tensor, k_THK: Tensor, v_THV: Tensor, g_TH: Tensor, beta_TH: Tensor | None
    ) -> Tensor:
        (rows, heads, value_size), (_, key_heads, key_size) = v_THV.shape, k_THK.shape
        if value_size % 8 or key_size % 4 or key_size * value_size > MAX_STATE:
            return self._reference.scan(layer, q_THK, k_THK, v_THV, g_TH, beta_TH)
        # Queries, keys and values are usually columns of one tensor, and are read where they lie.
        q, k, v = (x if x[0].is_contiguous() else x.contiguous() for x in (q_THK.float(), k_THK.float(), v_THV.float()))
        g, beta = g_TH.contiguous(), None if beta_TH is None else beta_TH.contiguous()
        counts = {rows, len(k), *(require_floats(x, heads) for x in (g, beta) if x is not None)}
        if counts != {self._rows} or q.shape != k.shape or heads % key_heads:
            raise ValueError(f"cannot scan {tuple(k.shape)} and {tuple(v.shape)} over {self._rows} rows")
        states = self.states(layer, (heads, key_size, value_size))
        y_THV = _Scan.apply(self, layer, states, q, k, v, g, beta)  # type: ignore[no-untyped-call]
        return self._handed_on(layer, states, y_THV)

    def states(self, layer: Hashable, shape: Sequence[int]) -> Tensor:
        return self._slots.states(layer, shape, torch.float32, self._device)

    def call_backward(self, name: str, layer: Hashable, states: Tensor, fields: Sequence[Any], *rest: int) -> None:
        assert isinstance(self._slots, Carry)
        dstates = self._slots.gradients(layer, states.shape[1:], states.dtype, states.device)
        self.call(name, (states, dstates), fields, *rest)
        self._slots.hand_back(layer, dstates)

    def call(self, name: str, states: Sequence[Tensor | None], fields: Sequence[Any], *rest: int) -> None:
        """`states` are the states and their gradient, and `fields` are those of the function's second structure."""
        shared = _structure([*self._tables, *states, len(self._tables[1]) - 1, torch.get_num_threads()])
        own = _structure(fields)
        getattr(self._library.functions, name)(ctypes.addressof(shared), ctypes.addressof(own), *rest)

    @cached_property
    def up_to_forks(self) -> "TokenRecurrence | None":
        """The part of a training pass whose states other segments start from."""
        sources = {segment.source for segment in self.segments}
        stems = [segment for segment in self.segments if segment.target in sources]
        return TokenRecurrence(self._library, stems, None, self._device) if stems else None

    @cached_property
    def _reference(self) -> Recurrence:
        return Scans()(self.segments, self._slots, self._device)

    def _handed_on(self, layer: Hashable, states: Tensor, y: Tensor) -> Tensor:
        if isinstance(self._slots, Carry):
            self._slots.hand_on(layer, states)
        return y


def _structure(fields: Sequence[Tensor | int | None]) -> Any:
    return (ctypes.c_int64 * len(fields))(*(x.data_ptr() if isinstance(x, Tensor) else x or 0 for x in fields))


def _independent_groups(segments: Sequence[Segment]) -> np.ndarray:
    """The bounds of the shortest runs of segments that read no state which an earlier run writes."""
    writers: dict[int, int] = {}
    needed = []
    for index, segment in enumerate(segments):
        needed.append(writers.get(segment.source, index))
        writers[segment.target] = index
    earliest = np.minimum.accumulate([len(segments), *needed[::-1]])[::-1]
    return np.flatnonzero(earliest == np.arange(len(earliest)))


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        recurrence: TokenRecurrence,
        layer: Hashable,
        states: Tensor,
        silu: bool,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
    ) -> Tensor:
        y, (width, channels) = torch.empty_like(x), weight.shape
        recurrence.call("convolve", (states, None), (x, weight, bias, None, y, None, channels, width, silu))
        ctx.recurrence, ctx.layer, ctx.silu = recurrence, layer, silu
        ctx.save_for_backward(states, x, weight, bias)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        states, x, weight, bias = ctx.saved_tensors
        dx, (width, channels) = torch.zeros_like(x), weight.shape
        fields = x, weight, bias, dy.contiguous(), None, dx, channels, width, ctx.silu
        ctx.recurrence.call_backward("convolve_backward", ctx.layer, states, fields)
        return None, None, None, None, dx, None, None


def _sizes(q: Tensor, k: Tensor, v: Tensor) -> tuple[int, ...]:
    return v.shape[1], *k.shape[1:], v.shape[2], q.stride(0), k.stride(0), v.stride(0)


def _scan(recurrence: TokenRecurrence, states: Tensor, inputs: Sequence[Any], recalled: Tensor | None) -> Tensor:
    out: Tensor = inputs[2].new_empty(inputs[2].shape)
    recurrence.call("scan", (states, None), (*inputs, None, out, recalled, *[None] * 5, *_sizes(*inputs[:3])))
    return out


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recurrence: TokenRecurrence, layer: Hashable, states: Tensor, *inputs: Any) -> Tensor:
        _, _, v, _, beta = inputs
        recalled = v.new_empty(v.shape) if beta is not None and any(ctx.needs_input_grad) else None
        # The states of the forks are large, and are computed again.
        ctx.recurrence, ctx.layer, ctx.state_shape = recurrence, layer, states.shape[1:]
        ctx.save_for_backward(*inputs, recalled)
        return _scan(recurrence, states, inputs, recalled)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, recalled = ctx.saved_tensors
        (q, k, v, g, beta), recurrence = inputs, ctx.recurrence
        states, (heads, key_size, value_size) = recurrence.states(ctx.layer, ctx.state_shape), ctx.state_shape
        if recurrence.up_to_forks:
            _scan(recurrence.up_to_forks, states, inputs, None)
        dq, dk = q.new_empty(2, len(q), heads, key_size)
        rest = v.new_empty(v.shape), torch.empty_like(g), None if beta is None else torch.empty_like(g)
        room = (2 + max(segment.rows for segment in recurrence.segments) // ANCHOR) * key_size * value_size
        scratch = q.new_empty(torch.get_num_threads(), room)
        fields = *inputs, dout.contiguous(), None, recalled, dq, dk, *rest, *_sizes(q, k, v)
        recurrence.call_backward("scan_backward", ctx.layer, states, fields, scratch.data_ptr(), room)
        if heads != k.shape[1]:  # Only a sum over the last axis has one order for any number of rows and threads.
            dq, dk = (x.unflatten(1, (k.shape[1], -1)).mT.contiguous().sum(-1) for x in (dq, dk))
        return None, None, None, dq, dk, *rest
