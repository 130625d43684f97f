"""`tinsmith runs compare`."""

from dataclasses import asdict
from functools import partial
from operator import attrgetter

import click

from ..protocol.settings import in_full
from ..protocol.wire import printable
from ..runs import Comparison, compare
from ..runs.comparison import Entry, title
from ..runs.names import label
from ._clients import rest
from ._completion import runs_and_sweeps
from .output import Columns, json_option, print_all, print_json, steps_of


@click.command("compare")
@click.argument("runs", nargs=-1, required=True, shell_complete=runs_and_sweeps)
@click.option("--by", metavar="METRIC", help="Default: the held-out loss, or what fits RL or distillation.")
@click.option("--highest/--lowest", default=None, help="Which value is best. Default: what the metric's name tells.")
@json_option
def compare_runs(runs: tuple[str, ...], by: str | None, highest: bool | None, as_json: bool) -> None:
    """Show the settings that differ beside the results, and name the best run.

    RUNS are names, ids, or the name of a sweep.
    """
    print_comparison(compare(rest(), runs, by, highest), as_json)


def print_comparison(comparison: Comparison, as_json: bool) -> None:
    """A table from the best run to the worst, and then the verdict. Warnings go to standard error."""
    best = comparison.best
    if as_json:
        print_json({"best": best and best.training_run_id, **asdict(comparison)})
        return
    print_all(comparison.entries, _columns(comparison), as_json=False)
    for entry in comparison.entries:
        if entry.unranked:
            click.echo(printable(f"Not ranked: {title(entry.run)}, since {entry.unranked}"))
    for warning in comparison.warnings:
        click.echo(printable(f"Warning: {warning}"), err=True)
    if best is None:
        click.echo("No run can be named the best.")
        return
    extreme = "highest" if comparison.higher_is_better else "lowest"
    click.echo(
        printable(f"Best: {title(best)}, with the {extreme} {comparison.metric}, {comparison.entries[0].value:.4g}")
    )


def _columns(comparison: Comparison) -> Columns[Entry]:
    entries, metric = comparison.entries, comparison.metric
    first: Columns[Entry] = {"name": lambda entry: label(entry.run), "id": lambda entry: entry.run.training_run_id}
    results: Columns[Entry] = {
        **({metric: attrgetter("value")} if metric else {}),
        **{name: partial(_held_out, name) for name in comparison.other_metrics},
        "step": lambda entry: steps_of(entry.run),
        "ending": lambda entry: entry.run.ending or entry.run.state,
    }
    taken = {*first, *results}
    settings = {f"settings.{name}" if name in taken else name: partial(_setting, name) for name in entries[0].settings}
    return {**first, **settings, **results}


def _held_out(name: str, entry: Entry) -> float | None:
    return entry.run.held_out.get(name)


def _setting(name: str, entry: Entry) -> str:
    return in_full(entry.settings[name])
