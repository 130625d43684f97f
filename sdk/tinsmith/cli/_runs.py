"""`tinsmith runs`."""

from dataclasses import asdict
from operator import attrgetter, itemgetter
from typing import Any, get_args

import click

from .._transport.paging import read_all
from ..errors import NotFoundError
from ..protocol.wire import printable
from ..types import OperationRecord, RunState, TrainingRun
from ._clients import rest
from ._completion import model_names, run_ids
from .output import Columns, json_option, print_all, print_fields, print_json, print_one, print_result

SERVICE_CURVES = [f"service/{name}" for name in ("loss", "grad_norm", "sampler_gap", "kl", "entropy")]
"""The service returns its own metrics only when they are asked for by name."""
COLUMNS: Columns[TrainingRun] = {
    "id": attrgetter("training_run_id"),
    "name": lambda run: run.user_metadata.get("name"),
    "tenant": attrgetter("model_owner"),
    "model": attrgetter("base_model"),
    "rank": attrgetter("lora_rank"),
    "state": attrgetter("state"),
    "steps": attrgetter("steps"),
    "loss": attrgetter("loss"),
    "reward": attrgetter("reward"),
    "last_request": attrgetter("last_request_time"),
    "waits_for": attrgetter("waiting_for"),
}
OPERATIONS: Columns[OperationRecord] = {
    "id": attrgetter("operation_id"),
    **{name: attrgetter(name) for name in ("kind", "state", "tokens", "wait_seconds", "compute_seconds")},
    "sent": attrgetter("created_at"),
    "error": attrgetter("error"),
}


@click.group()
def runs() -> None:
    """Watch and look after runs."""


@runs.command("list")
@click.option("--search", help="Words to find in the id, base model or metadata.")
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
@click.argument("run_id", shell_complete=run_ids)
@json_option
def info(run_id: str, as_json: bool) -> None:
    """Show a run, and what it waits for."""
    run = rest().get_training_run(run_id).result()
    paths = {
        name: (saved := getattr(run, name)) and saved.path for name in ("last_checkpoint", "last_sampler_checkpoint")
    }
    print_fields(asdict(run) if as_json else asdict(run) | paths, as_json)


@runs.command()
@click.argument("run_id", shell_complete=run_ids)
@click.option("--failed", is_flag=True, help="Only those that failed or were refused.")
@click.option("--limit", type=click.IntRange(1, 1000), default=20, show_default=True)
@json_option
def operations(run_id: str, failed: bool, limit: int, as_json: bool) -> None:
    """Show a run's latest operations, and its recoveries."""
    timeline = rest().list_operations(run_id, limit, failed=failed).result()
    if as_json:
        print_json(timeline)
        return
    print_all(timeline.operations, OPERATIONS, as_json=False)
    for each in timeline.recoveries:
        restored = f"restored on {each.to_worker}" if each.to_worker else "not yet restored"
        click.echo(printable(f"{each.time:%Y-%m-%dT%H:%M:%SZ}: worker {each.from_worker} {each.cause}; {restored}"))


@runs.command()
@click.argument("run_id", shell_complete=run_ids)
@click.option("--name", help="Every point of this one, such as reward or service/grad_norm.")
@json_option
def metrics(run_id: str, name: str | None, as_json: bool) -> None:
    """Show the last point of each metric: the client's, and the service's own."""
    client, curves = rest(), {}
    for wanted in [name] if name else [None, *SERVICE_CURVES]:
        curves.update(client.get_metrics(run_id, wanted).result())
    if name and not curves:
        raise NotFoundError(f"run {run_id} has no metric {name!r}; without --name, they are listed")
    points = [
        {"name": each, "step": step, "value": curve[step]}
        for each, curve in curves.items()
        for step in (curve if name else [max(curve)])
    ]
    print_all(points, {column: itemgetter(column) for column in ("name", "step", "value")}, as_json)


@runs.command()
@click.argument("run_id", shell_complete=run_ids)
@click.option("--stop", is_flag=True, help="Also end its samples, and refuse further work until a client attaches.")
@json_option
def cancel(run_id: str, stop: bool, as_json: bool) -> None:
    """Cancel a run's operations that have not ended. Without --stop, the run stays usable."""
    count = rest().cancel_training_run(run_id, stop=stop).result()
    print_result({"cancelled": count}, f"Cancelled {count} operation{'' if count == 1 else 's'}.", as_json)


@runs.command()
@click.argument("run_id", shell_complete=run_ids)
@json_option
def release(run_id: str, as_json: bool) -> None:
    """Stop counting a run as open. Its next use reopens it."""
    client = rest()
    client.release_training_run(run_id).result()
    print_one(client.get_training_run(run_id).result(), COLUMNS, as_json)


@runs.command()
@click.argument("run_id", shell_complete=run_ids)
@click.option("--with-checkpoints", is_flag=True, help="Delete its checkpoints too. Otherwise they stay.")
@json_option
def delete(run_id: str, with_checkpoints: bool, as_json: bool) -> None:
    """End a run, and free the storage that its state takes."""
    rest().delete_training_run(run_id, delete_checkpoints=with_checkpoints).result()
    print_result({"deleted": run_id}, f"Deleted {run_id}.", as_json)
