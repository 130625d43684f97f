"""`tinsmith runs`."""

from dataclasses import asdict
from operator import attrgetter, itemgetter
from textwrap import shorten
from typing import Any, get_args

import click

from .._transport.paging import read_all
from ..clients.rest import RestClient
from ..errors import BadRequestError, NotFoundError
from ..protocol.metrics import fitting
from ..protocol.settings import in_full
from ..protocol.wire import HELD_OUT, printable, show
from ..runs.names import find_run, is_id, label, lead_of, listing, runs_named
from ..runs.pace import clock, rate
from ..types import OperationRecord, RunState, TrainingRun
from ._clients import rest
from ._compare import compare_runs
from ._completion import model_names, run_ids
from .output import (
    Columns,
    json_option,
    print_all,
    print_fields,
    print_json,
    print_one,
    print_result,
    steps_of,
)

REASON_WIDTH = 80
SERVICE_CURVES = [f"service/{name}" for name in ("loss", "grad_norm", "sampler_gap", "kl", "entropy")]
"""The service returns its own metrics only when they are asked for by name."""


def _headline(run: TrainingRun) -> str | None:
    names = fitting([run.held_out])
    return f"{names[0].removeprefix(HELD_OUT)} {run.held_out[names[0]]:.4g}" if names else None


def _rate(run: TrainingRun) -> str | None:
    return None if run.seconds_per_step is None else rate(run.seconds_per_step)


def _left(run: TrainingRun) -> str | None:
    return None if run.seconds_left is None else clock(run.seconds_left)


COLUMNS: Columns[TrainingRun] = {
    "id": attrgetter("training_run_id"),
    "name": label,
    "tenant": attrgetter("model_owner"),
    "model": attrgetter("base_model"),
    "rank": attrgetter("lora_rank"),
    "state": attrgetter("state"),
    "ending": attrgetter("ending"),
    "steps": steps_of,
    "rate": _rate,
    "left": _left,
    "batch_loss": attrgetter("loss"),
    "batch_reward": attrgetter("reward"),
    "held_out": _headline,
    "last_request": attrgetter("last_request_time"),
    "waits_for": attrgetter("waiting_for"),
    "reason": lambda run: shorten(run.ending_reason or "", REASON_WIDTH, placeholder="..."),
}
OPERATIONS: Columns[OperationRecord] = {
    "id": attrgetter("operation_id"),
    **{name: attrgetter(name) for name in ("kind", "state", "tokens", "wait_seconds", "compute_seconds")},
    "sent": attrgetter("created_at"),
    "error": attrgetter("error"),
}


@click.group(commands=[compare_runs])
def runs() -> None:
    """Watch, compare and look after runs. RUN is a run's name or its id."""


@runs.command("list")
@click.option("--search", help="Words to find in the id, name, base model or metadata's values.")
@click.option("--name", help="Only those with exactly this name.", shell_complete=run_ids)
@click.option("--sweep", help="Only this sweep's.")
@click.option("--state", type=click.Choice(get_args(RunState)))
@click.option("--model", "base_model", help="Only this base model's.", shell_complete=model_names)
@click.option("--tenant", help="Another tenant's, for an operator. Default: yours.")
@click.option("--all-tenants", is_flag=True, help="Those of every tenant that you may see.")
@click.option("--limit", type=click.IntRange(1), help="Only this many of the newest. Default: all.")
@json_option
def list_runs(limit: int | None, as_json: bool, **filters: Any) -> None:
    """Show the runs, newest first. One that is not released counts as open."""
    client = rest()
    found = read_all(
        lambda page: client.list_training_runs(page.limit, page.offset, **filters).result().training_runs,
        lambda run: run.training_run_id,
        limit,
    )
    print_all(found, COLUMNS, as_json)


@runs.command()
@click.argument("run", shell_complete=run_ids)
@json_option
def info(run: str, as_json: bool) -> None:
    """Show a run's progress, ending, held-out metrics and settings, and what it waits for."""
    found = find_run(rest(), run)
    print_fields(asdict(found) if as_json else _fields(found), as_json)


@runs.command()
@click.argument("run", shell_complete=run_ids)
@click.option("--failed", is_flag=True, help="Only those that failed or were refused.")
@click.option("--limit", type=click.IntRange(1, 1000), default=20, show_default=True)
@json_option
def operations(run: str, failed: bool, limit: int, as_json: bool) -> None:
    """Show a run's latest operations, and its recoveries."""
    client = rest()
    timeline = client.list_operations(find_run(client, run).training_run_id, limit, failed=failed).result()
    if as_json:
        print_json(timeline)
        return
    print_all(timeline.operations, OPERATIONS, as_json=False)
    for each in timeline.recoveries:
        restored = f"restored on {each.to_worker}" if each.to_worker else "not yet restored"
        click.echo(printable(f"{each.time:%Y-%m-%dT%H:%M:%SZ}: worker {each.from_worker} {each.cause}; {restored}"))


@runs.command()
@click.argument("run", shell_complete=run_ids)
@click.option("--name", help="Every point of this one, such as reward or service/grad_norm.")
@json_option
def metrics(run: str, name: str | None, as_json: bool) -> None:
    """Show the last point of each metric: the client's, and the service's own."""
    client, curves = rest(), {}
    run_id = find_run(client, run).training_run_id
    for wanted in [name] if name else [None, *SERVICE_CURVES]:
        curves.update(client.get_metrics(run_id, wanted).result())
    if name and not curves:
        raise NotFoundError(f"run {run} has no metric {name!r}; without --name, they are listed")
    points = [
        {"name": each, "step": step, "value": curve[step]}
        for each, curve in curves.items()
        for step in (curve if name else [max(curve)])
    ]
    print_all(points, {column: itemgetter(column) for column in ("name", "step", "value")}, as_json)


@runs.command()
@click.argument("run", shell_complete=run_ids)
@click.option("--stop", is_flag=True, help="Also end its samples, and refuse further work until a client attaches.")
@json_option
def cancel(run: str, stop: bool, as_json: bool) -> None:
    """Cancel a run's operations that have not ended. Without --stop, the run stays usable."""
    client = rest()
    count = client.cancel_training_run(_open_run(client, run), stop=stop).result()
    print_result({"cancelled": count}, f"Cancelled {count} operation{'' if count == 1 else 's'}.", as_json)


@runs.command()
@click.argument("run", shell_complete=run_ids)
@json_option
def release(run: str, as_json: bool) -> None:
    """Stop counting a run as open. Its next use reopens it."""
    client = rest()
    client.release_training_run(run_id := _open_run(client, run)).result()
    print_one(client.get_training_run(run_id).result(), COLUMNS, as_json)


@runs.command()
@click.argument("run", shell_complete=run_ids)
@click.option("--with-checkpoints", is_flag=True, help="Delete its checkpoints too. Otherwise they stay.")
@click.option("--all", "every", is_flag=True, help="Every run of a name's work: each resume and each role.")
@json_option
def delete(run: str, with_checkpoints: bool, every: bool, as_json: bool) -> None:
    """End a run, and free the storage that its state takes."""
    client = rest()
    ids = [run] if is_id(run) else _to_delete(run, runs_named(client, run), every)
    for run_id in ids:
        client.delete_training_run(run_id, delete_checkpoints=with_checkpoints).result()
    print_result({"deleted": ids if every else ids[0]}, f"Deleted {', '.join(ids)}.", as_json)


def _to_delete(name: str, found: list[TrainingRun], every: bool) -> list[str]:
    one_series = len({run.record.series for run in found}) == 1
    if len(found) > 1 and not (every and one_series):
        choices = "one of their ids, or --all" if one_series else "one of their ids"
        raise BadRequestError(f"{len(found)} runs have the name {show(name)}; give {choices}:{listing(found)}")
    return [run.training_run_id for run in found]


def _open_run(client: RestClient, run: str) -> str:
    """The id of the run to cancel or release. A name's earlier runs do not count if their clients have left."""
    if is_id(run):
        return run
    found = runs_named(client, run)
    open_ = [each for each in found if each.released_at is None or each.pending_operations]
    if open_ and open_ != [lead_of(found)]:
        raise BadRequestError(f"{show(run)} could mean more than one run; give one of their ids:{listing(found)}")
    return lead_of(found).training_run_id


def _fields(run: TrainingRun) -> dict[str, object]:
    """A line for each fact, held-out metric and setting."""
    fields, record = asdict(run), asdict(run.record)
    for name in "record", "held_out", "held_out_steps", "seconds_per_step", "seconds_left":
        del fields[name]
    settings = {f"settings.{name}": in_full(value) for name, value in record.pop("settings").items()}
    fields |= {name: fields[name] and fields[name]["path"] for name in ("last_checkpoint", "last_sampler_checkpoint")}
    progress = {"steps": steps_of(run), "rate": _rate(run), "left": _left(run)}
    held_out = {name: f"{value:.4g} at step {run.held_out_steps[name]:,}" for name, value in run.held_out.items()}
    return fields | progress | record | held_out | settings
