"""Runs side by side: the settings that differ, and which run did best."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._transport import decode
from ..clients.rest import RestClient
from ..errors import BadRequestError, NotFoundError
from ..protocol import metrics
from ..protocol.settings import all_settings, differing
from ..protocol.wire import HELD_OUT, show
from ..types import TrainingRun
from ..v1 import runs_pb2
from . import names

_LOSS, _ACCURACY, _REWARD = (HELD_OUT + name for name in ("loss", "accuracy", "reward"))
MOST_METRICS = 6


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

    @property
    def other_metrics(self) -> list[str]:
        """The held-out metrics to show beside `metric`. Those that judge a run go before those that describe it."""
        others = {name for entry in self.entries for name in entry.run.held_out if name != self.metric}
        ordered = sorted(others, key=lambda name: (metrics.higher_is_better(name) is None, len(name), name))
        return ordered[: MOST_METRICS - 1]


class _Point(NamedTuple):
    step: int
    value: float


_Points = list[_Point | None]
"""Each run's latest point of one metric."""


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
    metric, points = _measure(rest, found, by) if by is not None else _fitting(found)
    if metric and higher_is_better is None and (higher_is_better := metrics.higher_is_better(metric)) is None:
        raise BadRequestError(f"the name of {show(metric)} does not tell which is better; give --highest or --lowest")
    return _ranked(found, metric, points, bool(higher_is_better))


def compare_messages(messages: Iterable[runs_pb2.Run], by: str | None = None) -> Comparison:
    """Compare runs as the API describes them. `by` is a held-out metric whose name tells which way is better."""
    runs = list(map(decode.training_run, messages))
    metric, points = (by, _held_out(runs, by)) if by else _fitting(runs)
    return _ranked(runs, metric, points, bool(metric and metrics.higher_is_better(metric)))


def _ranked(found: Sequence[TrainingRun], metric: str | None, points: _Points, higher_is_better: bool) -> Comparison:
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
    return Comparison(entries, metric, higher_is_better, [*_warnings(entries, metric), *notes])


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


def _held_out(runs: Sequence[TrainingRun], name: str) -> _Points:
    return [_Point(run.held_out_steps[name], run.held_out[name]) if name in run.held_out else None for run in runs]


def _fitting(runs: Sequence[TrainingRun]) -> tuple[str | None, _Points]:
    """The held-out metric to rank these runs by."""
    finished = [run.held_out for run in runs if _has_finished(run)]
    if not (fitting := metrics.fitting(finished) or metrics.fitting([run.held_out for run in runs])):
        return None, [None] * len(runs)
    # If every run has the same success rate, for example, their rewards may still tell them apart.
    telling = (name for name in fitting if len({own.get(name) for own in finished}) > 1)
    metric = next(telling, fitting[0])
    # A larger beta lowers DPO's loss by itself, while the share of pairs that are ranked rightly has no scale.
    rescaled = metric == _LOSS and _differing(runs)[0].keys() & metrics.SCALING_LOSS
    if rescaled and finished and all(_ACCURACY in own for own in finished):
        metric = _ACCURACY
    return metric, _held_out(runs, metric)


def _measure(rest: RestClient, runs: Sequence[TrainingRun], by: str) -> tuple[str, _Points]:
    """The metric that `by` means, which need not be a held-out one."""
    for name in HELD_OUT + by, by:
        if any(points := _held_out(runs, name)):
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
    own = [all_settings(run.record.recipe, run.base_model, run.lora_rank, run.record.settings) for run in runs]
    differ = differing(own)
    return [{name: each.get(name) for name in differ} for each in own]


def _warnings(entries: Sequence[Entry], metric: str | None) -> Iterator[str]:
    """Reasons to doubt the ranking."""
    runs, ranked = [entry.run for entry in entries], [entry for entry in entries if not entry.unranked]
    if groups := _groups(runs, "data_fingerprint"):
        yield f"the runs' data differ: {groups}"
    if groups := _groups(runs, "held_out_fingerprint"):
        yield f"the runs' held-out sets differ, so their metrics do not measure the same: {groups}"
    if defining := [name for name in metrics.DEFINED_BY.get(metric or "", ()) if name in entries[0].settings]:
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
