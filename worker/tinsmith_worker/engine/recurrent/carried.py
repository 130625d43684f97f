"""Recurrent layers for one slice of a long pass: states go on to later slices, and their gradients come back."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from ..attention.cached_attention import RESERVED_STATES, KvCache
from ..attention.tree import Forest
from .chunked import Scans, conv_state, scan_state
from .hook import Recurrence
from .segments import Segment, forest_segments


class SliceSegments(NamedTuple):
    """A slice's segments, which count rows and slots from the slice's start."""

    segments: list[Segment]
    slots: int
    entering: dict[int, int]
    """For each state that an earlier slice wrote, its slot in this slice by its slot in the whole pass."""
    leaving: dict[int, int]
    """The same for each state that a later slice reads."""


def slice_segments(forest: Forest, bounds: Sequence[int]) -> list[SliceSegments]:
    whole, found = forest_segments(forest, bounds[1:-1]), []
    last_read = {segment.source: segment.start for segment in whole}
    for after, group in groupby(whole, lambda segment: int(np.searchsorted(bounds, segment.start, "right"))):
        own, start, end = list(group), bounds[after - 1], bounds[after]
        sources, targets = {s.source for s in own}, {s.target for s in own}
        slots = {slot: place for place, slot in enumerate(sorted({*range(RESERVED_STATES), *sources, *targets}))}
        segments = [Segment(s.start - start, s.rows, slots[s.source], slots[s.target]) for s in own]
        entering = {slot: slots[slot] for slot in sources - targets if slot >= RESERVED_STATES}
        leaving = {slot: slots[slot] for slot in targets if last_read.get(slot, 0) >= end}
        found.append(SliceSegments(segments, len(slots), entering, leaving))
    return found


@dataclass
class CarriedStates:
    """Both are keyed by layer and slot."""

    states: dict[tuple[Hashable, int], Tensor] = field(default_factory=dict)
    gradients: dict[tuple[Hashable, int], Tensor] = field(default_factory=dict)


class _Call(NamedTuple):
    """One convolution or scan."""

    layer: Hashable
    shape: tuple[int, ...]
    dtype: torch.dtype
    run: Callable[..., Tensor]
    """Takes a `Recurrence` and the inputs that have gradients."""


class CarriedRecurrence:
    """It goes forward as sampling does, in a cache. It goes backward through `scans`, from the same states."""

    def __init__(
        self,
        carried: CarriedStates,
        own: SliceSegments,
        recurrence: Callable[[Sequence[Segment], KvCache, torch.device], Recurrence],
        scans: Scans,
        device: torch.device,
    ) -> None:
        self._carried, self._own, self._scans, self._device = carried, own, scans, device
        self._cache = KvCache(0, state_slots=own.slots - RESERVED_STATES)
        self._recurrence = recurrence(own.segments, self._cache, device)

    def convolve(self, layer: Hashable, x_TC: Tensor, weight_CW: Tensor, bias_C: Tensor | None, silu: bool) -> Tensor:
        def run(recurrence: Recurrence, x_TC: Tensor) -> Tensor:
            return recurrence.convolve(layer, x_TC, weight_CW, bias_C, silu)

        return self._apply(_Call(layer, *conv_state(x_TC, weight_CW), run), x_TC)

    def scan(
        self, layer: Hashable, q_THK: Tensor, k_THK: Tensor, v_THV: Tensor, g_TH: Tensor, beta_TH: Tensor | None
    ) -> Tensor:
        call = _Call(layer, *scan_state(k_THK, v_THV), lambda recurrence, *inputs: recurrence.scan(layer, *inputs))
        return self._apply(call, q_THK, k_THK, v_THV, g_TH, beta_TH)

    def forward(self, call: _Call, inputs: Sequence[Tensor | None]) -> Tensor:
        states = self._entered(call, self._cache.states(call.layer, call.shape, call.dtype, self._device))
        y = call.run(self._recurrence, *inputs)
        for slot, place in self._own.leaving.items():
            self._carried.states[call.layer, slot] = states[place].clone()
        self._cache.free()
        return y

    def backward(self, call: _Call, inputs: Sequence[Tensor | None], dy: Tensor) -> list[Tensor | None]:
        carried = self._carried
        dafter, before = torch.zeros(2, self._own.slots, *call.shape, dtype=call.dtype, device=self._device).unbind()
        for slot, place in self._own.leaving.items():
            dafter[place] = carried.gradients.pop((call.layer, slot))
            del carried.states[call.layer, slot]
        leaves = [x if x is None else x.detach().requires_grad_() for x in (self._entered(call, before), *inputs)]
        with torch.enable_grad():
            after = cast(Tensor, leaves[0]).clone()
            y = call.run(self._scans(self._own.segments, after, self._device), *leaves[1:])
        dbefore, *found = torch.autograd.grad([y, after], [x for x in leaves if x is not None], [dy, dafter])
        for slot, place in self._own.entering.items():
            carried.gradients[call.layer, slot] = dbefore[place] + carried.gradients.get((call.layer, slot), 0)
        return [*found, *[None] * (len(inputs) - len(found))]  # Only the last input can be missing.

    def _entered(self, call: _Call, states: Tensor) -> Tensor:
        for slot, place in self._own.entering.items():
            states[place] = self._carried.states[call.layer, slot]
        return states

    def _apply(self, call: _Call, *inputs: Tensor | None) -> Tensor:
        return cast(Tensor, _Carry.apply(self, call, *inputs))  # type: ignore[no-untyped-call]


class _Carry(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recurrence: CarriedRecurrence, call: _Call, *inputs: Tensor | None) -> Tensor:
        ctx.recurrence, ctx.call = recurrence, call
        ctx.save_for_backward(*inputs)
        return recurrence.forward(call, inputs)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.recurrence.backward(ctx.call, ctx.saved_tensors, dy)
