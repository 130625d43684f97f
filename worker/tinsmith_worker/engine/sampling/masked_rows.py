"""Chooses the rows of a pass that draw now. A row whose mask is late is held back, and draws in a later pass."""

import time
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from ..upload import send
from .scheduler import Plan
from .sequence import Sample

PATIENCE_SECONDS = 0.003
"""How long a pass waits for masks. A GPU is still computing the features by then, and a CPU has given them its time."""


def fetch_masks(samples: Iterable[Sample], seconds: float = 0) -> None:
    deadline = time.perf_counter() + seconds
    for constraint in {s.job.constraint for s in samples if s.job.constraint and s.matcher and not s.matcher.mask}:
        constraint.exchange(max(0, deadline - time.perf_counter()))


def rows_that_draw(plan: Plan, features_RD: Tensor, held: Sequence[Sample]) -> tuple[Tensor, list[Sample]]:
    """The features and the sample of each row, from the plan and from those held back before, that can be read out."""
    planned = [sample for sample, span in plan if span.wanted]
    fetch_masks([*planned, *held])
    fetch_masks(planned if plan else held, PATIENCE_SECONDS)  # A mask that was late once is not waited for again.
    rows: list[int] = []
    owners: list[Sample] = []
    end = 0
    for sample, span in plan:
        own = range(end, end := end + span.wanted)
        if sample.slot_table is None:  # It has stopped since it was planned.
            continue
        if own and sample.computed > sample.first_drawing_row and not sample.can_draw:
            # This is a copy, since a CUDA graph writes the next pass's features to the same place.
            sample.held, own = features_RD[end - 1 : end].clone(), own[:-1]
        rows += own
        owners += [sample] * len(own)
    if len(rows) < end:
        features_RD = features_RD[send(np.array(rows, np.int64), features_RD.device)]
    if ready := [sample for sample in held if sample.held is not None and sample.can_draw]:
        features_RD = torch.cat([*([features_RD] if rows else []), *(sample.held for sample in ready)])
        for sample in ready:
            sample.held = None
    return features_RD, owners + ready
