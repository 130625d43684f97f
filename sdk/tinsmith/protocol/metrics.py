"""Which metric says how good a run is, and which way is better."""

import re
<<<<<<< Updated upstream
from collections.abc import Sequence

from ..protocol.wire import HELD_OUT
from ..types import TrainingRun
=======
from collections.abc import Collection, Sequence

from .wire import HELD_OUT
>>>>>>> Stashed changes

_FITTING = "teacher_kl", "evaluator", "success", "reward", "loss"
"""In order of preference. An evaluator goes before the reward, which training can have exploited."""
_LOWER = "loss", "kl", "nll", "perplexity", "ppl", "error"
_HIGHER = "reward", "success", "evaluator", "accuracy", "acc", "score", "margin"

<<<<<<< Updated upstream
DEFINED_BY = {
    f"{HELD_OUT}loss": (
        *("recipe", "base_model", "beta", "reference"),
        *("margin", "center_coeff", "desirable_weight", "undesirable_weight"),
    ),
    f"{HELD_OUT}reward": ("reward", "rubric", "judge_question"),
    f"{HELD_OUT}evaluator": ("evaluator",),
    f"{HELD_OUT}teacher_kl": ("teacher", "hint", "hint_column", "document", "skill", "temperature"),
}
"""The settings that change what a metric measures, and not only how well a run does on it."""


def fitting(runs: Sequence[TrainingRun]) -> list[str]:
    """The held-out metrics to judge these runs by, from the most fitting. Those that more of them have go first."""
    counts = {name: sum(name in run.held_out for run in runs) for name in (HELD_OUT + each for each in _FITTING)}
    if not any(counts.values()):
        others = {name for run in runs for name in run.held_out if higher_is_better(name) is not None}
        counts = {name: sum(name in run.held_out for run in runs) for name in sorted(others)}
=======

def fitting(runs: Sequence[Collection[str]]) -> list[str]:
    """The metrics to judge runs by, given the names of each run's. Those that more of the runs have go first."""
    counts = {name: sum(name in run for run in runs) for name in (HELD_OUT + each for each in _FITTING)}
    if not any(counts.values()):
        others = {name for run in runs for name in run if higher_is_better(name) is not None}
        counts = {name: sum(name in run for run in runs) for name in sorted(others)}
>>>>>>> Stashed changes
    return sorted((name for name in counts if counts[name]), key=lambda name: -counts[name])


def higher_is_better(metric: str) -> bool | None:
    """Judged by the name, as in `eval/reward/brevity` or `val_loss`. None if the name does not tell."""
    name = metric.removeprefix(HELD_OUT).lower()
    for word in name.partition("/")[0], re.split(r"[\W_]", name)[-1]:
        if word in _LOWER + _HIGHER:
            return word in _HIGHER
    return None
