"""Brings the experts that a pass's drawing rows used from the KV cache to their samples.

Each row is fetched with the token that it draws. So a sample keeps the experts that it was really drawn with, even if
it is preempted and its tokens are computed again.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from ..upload import Download, upload
from .sequence import Sample


class ExpertRows:
    def __init__(self, experts_SLK: Tensor, owners: Sequence[Sample]) -> None:
        """Start the copy, before the samples expect their rows. `owners` has the sample of each row."""
        self._draws: list[tuple[Sample, int]] = []
        """Samples, each with the number of its token."""
        self._prompts: list[Sample] = []
        slots, prompts = [], []
        for sample, rows in Counter(owners).items():
            row, options = sample.next_row + rows - 1, sample.options
            if options.record_draws and options.max_tokens and row >= sample.first_drawing_row and sample.slot_table:
                self._draws.append((sample, row - sample.first_drawing_row))
                slots.append(sample.slot_table.slots.item(row))
                if row == sample.first_drawing_row and sample.index == 0:
                    self._prompts.append(sample)
                    prompts.append(sample.slot_table.slots[:row])
        indices = upload([np.array(slots), *prompts], experts_SLK.device) if slots else []
        self._download = Download([experts_SLK.index_select(0, own) for own in indices]) if slots else None

    def read(self) -> None:
        if self._download is None:
            return
        drawn_RLK, *prompts = self._download.read()
        for (sample, number), experts_LK in zip(self._draws, drawn_RLK, strict=True):
            if sample.experts is None:  # Pages that are never written take no memory.
                sample.experts = np.empty((sample.options.max_tokens, *experts_LK.shape), experts_LK.dtype)
            sample.experts[number] = experts_LK
        for sample, experts_TLK in zip(self._prompts, prompts, strict=True):
            sample.results.prompt_experts = experts_TLK.copy()  # Not in pinned memory, which is scarce.
