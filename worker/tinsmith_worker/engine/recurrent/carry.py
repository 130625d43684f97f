"""The recurrent states of a training pass. Between slices, states go forward and their gradients come back."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from ..attention.cached_attention import RESERVED_STATES
from ..attention.tree import Forest
from .segments import Segment, forest_segments


@dataclass
class Handover:
    """By layer, a state that one slice writes and later ones read."""

    states: dict[Hashable, Tensor] = field(default_factory=dict)
    gradients: dict[Hashable, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class Carry:
    """Makes a layer's table of states, which lasts for one call. A whole pass hands nothing over."""

    slots: int
    entering: dict[int, Handover] = field(default_factory=dict)
    leaving: dict[int, Handover] = field(default_factory=dict)

    def states(self, layer: Hashable, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        states = torch.zeros(self.slots, *shape, dtype=dtype, device=device)
        for slot, handover in self.entering.items():
            states[slot] = handover.states[layer]
        return states

    def hand_on(self, layer: Hashable, states: Tensor) -> None:
        for slot, handover in self.leaving.items():
            handover.states[layer] = states[slot].detach().clone()

    def gradients(self, layer: Hashable, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        """Of the table as the forward pass left it. All later slices must have gone backward."""
        dstates = torch.zeros(self.slots, *shape, dtype=dtype, device=device)
        for slot, handover in self.leaving.items():
            dstates[slot] = handover.gradients[layer]
        return dstates

    def hand_back(self, layer: Hashable, dstates: Tensor) -> None:
        for slot, handover in self.entering.items():
            handover.gradients[layer] = dstates[slot] + handover.gradients.get(layer, 0)


def slice_segments(forest: Forest, bounds: Sequence[int]) -> list[tuple[list[Segment], Carry]]:
    """Each slice's segments, with rows and slots that are counted within the slice."""
    whole, handovers, found = forest_segments(forest, bounds[1:-1]), dict[int, Handover](), []
    last_read = {segment.source: segment.start for segment in whole}
    for after, group in groupby(whole, lambda segment: int(np.searchsorted(bounds, segment.start, "right"))):
        own, start, end = list(group), bounds[after - 1], bounds[after]
        sources, targets = {s.source for s in own}, {s.target for s in own}
        slots = {slot: place for place, slot in enumerate(sorted({*range(RESERVED_STATES), *sources, *targets}))}
        entering = {slots[slot]: handovers[slot] for slot in sources if slot in handovers}
        leaving = {slots[t]: handovers.setdefault(t, Handover()) for t in targets if last_read.get(t, 0) >= end}
        segments = [Segment(s.start - start, s.rows, slots[s.source], slots[s.target]) for s in own]
        found.append((segments, Carry(len(slots), entering, leaving)))
    return found
