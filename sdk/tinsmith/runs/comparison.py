"""Runs side by side: the settings that differ, and which run did best."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..clients.rest import RestClient
from ..errors import BadRequestError, NotFoundError
from ..protocol import metrics
from ..protocol.wire import HELD_OUT, show
from ..types import TrainingRun
from . import names

_LOSS, _ACCURACY, _REWARD = (HELD_OUT + name for name in ("loss", "accuracy", "reward"))
_SCALING_LOSS = "recipe", "beta", "margin", "center_coeff", "desirable_weight", "undesirable_weight", "train_on_prompt"
_DEFINED_BY = {
    _LOSS: (*_SCALING_LOSS, "base_model", "reference", "chat_template", "template", "template_option"),
    _ACCURACY: ("reference",),
    _REWARD: (
        *("reward", "judge_question", "ensemble", "disagreement_coeff"),
        *("length_penalty", "length_normalization", "unfinished_penalty"),
    ),
    f"{HELD_OUT}success": ("pass_reward",),
    f"{HELD_OUT}evaluator": ("evaluator",),
    f"{HELD_OUT}teacher_kl": ("teacher", "replies", "top_k", "max_tokens", "hint", "hint_column", "document", "skill"),
}
"""The settings that change what a metric measures, and not only how well a run does on it."""


@dataclass(frozen=True)
class Entry:
    run: TrainingRun
    settings: dict[str, Any]
    """Only those that differ between the runs. One that this run lacks is None."""
    value: float | None
    """The run's latest value of the comparison's metric."""
    unranked: str | None
    """Why the run cannot be the best, if so."""


@dataclass(frozen=True)
class Comparison:
    entries: list[Entry]
    """From the best to the worst, and then the unranked."""
    metric: str | None
    """None if no run has a held-out metric whose name tells which way is better."""
    higher_is_better: bool
    warnings: list[str]

    @property
    def best(self) -> TrainingRun | None:
        return None if self.entries[0].unranked else self.entries[0].run


class _Point(NamedTuple):
    step: int
    value: float


def compare(
    rest: RestClient, runs: str | Iterable[str], by: str | None = None, higher_is_better: bool | None = None
) -> Comparison:
    """Compare runs, given by their ids, their names or their sweep's name. Only a finished run can be the best.

    Args:
        by: A metric, with or without `eval/`. Default: the held-out metric that fits the runs, such as the loss.
        higher_is_better: Default: what the metric's name tells.
    """
    given = [runs] if isinstance(runs, str) else list(runs)
    found = list({run.training_run_id: run for each in given for run in _find(rest, each)}.values())
    if not found:
        raise BadRequestError("there is nothing to compare; give runs or a sweep")
    metric, points = _measure(rest, found, by)
    if metric and higher_is_better is None and (higher_is_better := metrics.higher_is_better(metric)) is None:
        raise BadRequestError(f"the name of {show(metric)} does not tell which is better; give --highest or --lowest")
    # A run that diverged has no last value, since metrics must be finite, and an earlier one would flatter it.
    stale = [point is not None and point.step < run.steps for run, point in zip(found, points, strict=True)]
    reasons = [_unranked(run, point, metric) for run, point in zip(found, points, strict=True)]
    any_fresh = any(not reason and not old for reason, old in zip(reasons, stale, strict=True))
    entries, notes = [], []
    for run, settings, point, reason, old in zip(found, _differing(found), points, reasons, stale, strict=True):
        if point and old and not reason:
            age = f"its last {metric} is from step {point.step} of {run.steps}"
            notes += [] if any_fresh else [f"{title(run)}: {age}"]
            reason = age if any_fresh else None
        entries.append(Entry(run, settings, point.value if point else None, reason))
    sign = -1 if higher_is_better else 1
    entries.sort(key=lambda entry: title(entry.run))  # Ties must not depend on how the runs were given.
    entries.sort(key=lambda entry: (bool(entry.unranked), entry.value is None, sign * (entry.value or 0)))
    return Comparison(entries, metric, bool(higher_is_better), [*_warnings(entries, metric), *notes])


def title(run: TrainingRun) -> str:
    return names.label(run) or run.training_run_id


def _find(rest: RestClient, text: str) -> list[TrainingRun]:
    if names.is_id(text):
        return [rest.get_training_run(text).result()]
    members: dict[tuple[str, str], list[TrainingRun]] = defaultdict(list)
    for run in names.runs_with(rest, sweep=text):
        members[run.record.name, run.record.series].append(run)
    found = [names.lead_of(runs) for runs in reversed(members.values())]
    if named := [run for run in names.runs_with(rest, name=text) if run.record.sweep != text]:
        found.append(names.lead_of(names.related(text, named)))
    if not found:
        raise names.not_found(rest, text)
    return found


def _measure(rest: RestClient, runs: Sequence[TrainingRun], by: str | None) -> tuple[str | None, list[_Point | None]]:
    """The metric to rank by, and each run's latest point of it."""

    def held_out(name: str) -> list[_Point | None]:
        return [_Point(run.held_out_steps[name], run.held_out[name]) if name in run.held_out else None for run in runs]

    if by is None:
        finished = [run.held_out for run in runs if _has_finished(run)]
        if not (fitting := metrics.fitting(finished) or metrics.fitting([run.held_out for run in runs])):
            return None, [None] * len(runs)
        # If every run has the same success rate, for example, their rewards may still tell them apart.
        telling = (name for name in fitting if len({own.get(name) for own in finished}) > 1)
        metric = next(telling, fitting[0])
        # A larger beta lowers DPO's loss by itself, while the share of pairs that are ranked rightly has no scale.
        rescaled = metric == _LOSS and _differing(runs)[0].keys() & _SCALING_LOSS
        if rescaled and finished and all(_ACCURACY in own for own in finished):
            metric = _ACCURACY
        return metric, held_out(metric)
    for name in HELD_OUT + by, by:
        if any(points := held_out(name)):
            return name, points
    curves = [rest.get_metrics(run.training_run_id, by).result().get(by) if by else None for run in runs]
    if not any(curves):
        known = ", ".join(sorted({name for run in runs for name in run.held_out})) or "none"
        raise NotFoundError(f"none of the runs has a metric {show(by)}; their held-out metrics are: {known}")
    return by, [_Point(*max(curve.items())) if curve else None for curve in curves]


def _has_finished(run: TrainingRun) -> bool:
    """A run that keeps no record has no ending, and counts as finished once its client has left."""
    return run.ending == "finished" or (run.ending is None and run.state == "released")


def _unranked(run: TrainingRun, point: _Point | None, metric: str | None) -> str | None:
    if run.ending in ("failed", "interrupted"):
        cause = f": {run.ending_reason.splitlines()[0]}" if run.ending_reason else ""
        return f"it {'failed' if run.ending == 'failed' else 'was interrupted'}{cause}"
    if not _has_finished(run):
        return "it has not finished"
    return None if point else f"it has no {metric or 'held-out metric to rank by'}"


def _differing(runs: Sequence[TrainingRun]) -> list[dict[str, Any]]:
    settings = [
        {"recipe": run.record.recipe or None, "base_model": run.base_model, "rank": run.lora_rank}
        | dict(_flat(run.record.settings))
        for run in runs
    ]
    every = dict.fromkeys(name for own in settings for name in own)
    differing = [name for name in every if any(own.get(name) != settings[0].get(name) for own in settings)]
    return [{name: own.get(name) for name in differing} for own in settings]


def _flat(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        yield from _flat(value, f"{prefix}{name}.") if isinstance(value, dict) else [(prefix + name, value)]


def _warnings(entries: Sequence[Entry], metric: str | None) -> Iterator[str]:
    """Reasons to doubt the ranking."""
    runs, ranked = [entry.run for entry in entries], [entry for entry in entries if not entry.unranked]
    if groups := _groups(runs, "data_fingerprint"):
        yield f"the runs' data differ: {groups}"
    if groups := _groups(runs, "held_out_fingerprint"):
        yield f"the runs' held-out sets differ, so their metrics do not measure the same: {groups}"
    if defining := [name for name in _DEFINED_BY.get(metric or "", ()) if name in entries[0].settings]:
        yield f"the runs differ in {' and '.join(defining)}, which changes what {metric} measures"
    if metric == _REWARD and sum(run.record.recipe == "rlhf" for run in runs) > 1:
        yield f"each rlhf run trained its own reward model, so {metric} may not measure the same; give --evaluator"
    for name in dict.fromkeys(titles := [title(run) for run in runs]):
        if titles.count(name) > 1:
            yield f"{titles.count(name)} of the runs have the name {name}"
    for run in (entry.run for entry in ranked):
        if run.ending is None:
            yield f"{title(run)} did not record how it ended"
        elif run.ending_reason:
            yield f"{title(run)} stopped after step {run.steps}: {run.ending_reason}"
    if tied := [title(entry.run) for entry in ranked[1:] if entry.value == ranked[0].value]:
        yield f"{title(ranked[0].run)} ties with {', '.join(tied)}"


def _groups(runs: Sequence[TrainingRun], fingerprint: str) -> str:
    """The runs, grouped by a fingerprint, in words. Empty if they all have the same."""
    groups: dict[str, list[str]] = defaultdict(list)
    for run in runs:
        groups[getattr(run.record, fingerprint)].append(title(run))
    parts = [", ".join(titles) + ("" if given else " (not recorded)") for given, titles in groups.items()]
    return " | ".join(parts) if len(parts) > 1 else ""
