"""Which metric says how good a run is, and which way is better."""

import re
from collections.abc import Collection, Sequence

from .wire import HELD_OUT

_FITTING = "teacher_kl", "evaluator", "success", "reward", "loss"
"""In order of preference. An evaluator goes before the reward, which training can have exploited."""
_LOWER = "loss", "kl", "nll", "perplexity", "ppl", "error"
_HIGHER = "reward", "success", "evaluator", "accuracy", "acc", "score", "margin"


def fitting(runs: Sequence[Collection[str]]) -> list[str]:
    """The metrics to judge runs by, given the names of each run's. Those that more of the runs have go first."""
    counts = {name: sum(name in run for run in runs) for name in (HELD_OUT + each for each in _FITTING)}
    if not any(counts.values()):
        others = {name for run in runs for name in run if higher_is_better(name) is not None}
        counts = {name: sum(name in run for run in runs) for name in sorted(others)}
    return sorted((name for name in counts if counts[name]), key=lambda name: -counts[name])


def higher_is_better(metric: str) -> bool | None:
    """Judged by the name, as in `eval/reward/brevity` or `val_loss`. None if the name does not tell."""
    name = metric.removeprefix(HELD_OUT).lower()
    for word in name.partition("/")[0], re.split(r"[\W_]", name)[-1]:
        if word in _LOWER + _HIGHER:
            return word in _HIGHER
    return None
