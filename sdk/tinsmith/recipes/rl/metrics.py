"""A step's metrics from those of its updates."""

from collections.abc import Sequence
from statistics import fmean

from ..parts import Metrics

_NAMES = {
    "loss:sum": "loss",
    "grad_norm": "grad_norm",
    "entropy:mean": "entropy",
    "clip_fraction:mean": "clip_fraction",
    "truncated_fraction:mean": "truncated_fraction",
    "value_loss:mean": "value_loss",
}


def of_updates(updates: Sequence[Metrics]) -> Metrics:
    """Means over the updates.

    `sampler_gap` is the first update's, since later ones also measure the policy's change.
    """
    if not updates:
        return {"loss": 0.0}
    means = {ours: fmean(each[theirs] for each in updates) for theirs, ours in _NAMES.items() if theirs in updates[0]}
    return means | {"sampler_gap": updates[0]["sampler_gap:mean"]}
