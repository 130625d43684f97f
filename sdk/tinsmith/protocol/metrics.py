"""Which metric says how good a run is, and which way is better."""

import re
from collections.abc import Collection, Sequence

from .wire import HELD_OUT

_FITTING = "teacher_kl", "evaluator", "success", "reward", "loss"
"""In order of preference. An evaluator goes before the reward, which training can have exploited."""
_LOWER = "loss", "kl", "nll", "perplexity", "ppl", "error"
_HIGHER = "reward", "success", "evaluator", "accuracy", "acc", "score", "margin"
SCALING_LOSS = "recipe", "beta", "margin", "center_coeff", "desirable_weight", "undesirable_weight", "train_on_prompt"
DEFINED_BY = {
    f"{HELD_OUT}loss": (*SCALING_LOSS, "base_model", "reference", "chat_template", "template", "template_option"),
    f"{HELD_OUT}accuracy": ("reference",),
    f"{HELD_OUT}reward": (
        *("reward", "judge_question", "ensemble", "disagreement_coeff"),
        *("length_penalty", "length_normalization", "unfinished_penalty"),
    ),
    f"{HELD_OUT}success": ("pass_reward",),
    f"{HELD_OUT}evaluator": ("evaluator",),
    f"{HELD_OUT}teacher_kl": ("teacher", "replies", "top_k", "max_tokens", "hint", "hint_column", "document", "skill"),
}
"""The settings that change what a metric measures, and not only how well a run does on it."""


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
