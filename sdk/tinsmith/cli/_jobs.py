"""`tinsmith jobs`, and `--detach`."""

from operator import attrgetter
from pathlib import Path
from typing import get_args

import click

from ..clients.jobs import JobClient
from ..clients.service import ServiceClient
from ..protocol.wire import printable
from ..recipes.jobs import submit, submit_sweep
from ..recipes.parts import Config
from ..recipes.sweep import Grid
from ..types import Job, JobState
from ._clients import service
from .output import Columns, json_option, print_all, print_fields, print_json, print_result, steps_of


def _name_after_recipe(context: click.Context, _: click.Parameter, detached: bool) -> bool:
    """A job needs no --out, which only names it."""
    if detached:
        context.default_map = {"out": context.command.name, **(context.default_map or {})}
    return detached


DETACH = click.Option(
    ["--detach", "detached"],
    is_flag=True,
    is_eager=True,
    callback=_name_after_recipe,
    help="Have the service run it as a job, and print the job's id.",
)
COLUMNS: Columns[Job] = {
    **{name: attrgetter(name) for name in ("id", "name", "recipe")},
    "tenant": attrgetter("owner"),
    "state": attrgetter("state"),
    "place": attrgetter("queue_place"),
    "steps": lambda job: job.run and steps_of(job.run),
    "created": attrgetter("created_at"),
    "waits_for": attrgetter("waiting_for"),
}


def detach(method: str, config: Config, grid: Grid, as_json: bool) -> None:
    """Submit a job, or with a `grid` one for each run of the sweep."""

    def tell(job: Job) -> None:
        click.echo(f"{job.name} is stored; to watch it: tinsmith jobs follow {job.id}", err=True)
        if not as_json:
            click.echo(job.id)

    with ServiceClient() as client:
        if grid:
            submitted = submit_sweep(method, config, client, grid, tell)
        else:
            submitted = [submit(method, config, client)]
            tell(submitted[0])
    if as_json:
        print_json(submitted if grid else submitted[0])


@click.group()
def jobs() -> None:
    """Watch and look after the recipes that were given --detach."""


@jobs.command("list")
@click.option("--state", type=click.Choice(get_args(JobState)))
@click.option("--all-tenants", is_flag=True, help="Those of every tenant that you may see.")
@click.option("--limit", type=click.IntRange(1), help="Only the newest.")
@json_option
def list_jobs(state: JobState | None, all_tenants: bool, limit: int | None, as_json: bool) -> None:
    """List jobs, newest first."""
    print_all(_jobs().list(state, all_tenants, limit), COLUMNS, as_json)


@jobs.command()
@click.argument("job_id")
@json_option
def show(job_id: str, as_json: bool) -> None:
    """Describe a job."""
    job = _jobs().get(job_id)
    if as_json:
        print_json(job)
        return
    more = {"run": job.run and job.run.training_run_id, "attempts": job.attempts, "ended": job.ended_at}
    ending = {name: getattr(job, name) for name in ("path", "best_path", "stopped", "error")}
    print_fields({name: read(job) for name, read in COLUMNS.items()} | more | ending | job.metrics, as_json=False)


@jobs.command()
@click.argument("job_id")
@json_option
def follow(job_id: str, as_json: bool) -> None:
    """Show a job's log until it ends, and print its checkpoint's path.

    The exit code is the one that the recipe would have had here. Ctrl-C leaves the job running.
    """
    with ServiceClient() as client:  # It waits longer than other commands do, so as to outlast a restart.
        job = client.create_job_client().follow(job_id, lambda line: click.echo(printable(line), err=True))
    if job.stopped:
        click.echo(f"stopped after step {job.steps}: {printable(job.stopped)}", err=True)
    if job.best_path:
        click.echo(f"best on the held-out prompts: {job.best_path}", err=True)
    print_result(job, job.path or "", as_json)


@jobs.command()
@click.argument("job_id")
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
def download(job_id: str, folder: Path) -> None:
    """Write what the recipe would have left in --out to a new FOLDER, from which it can be resumed."""
    _jobs().download(job_id, folder)


@jobs.command()
@click.argument("job_id")
@json_option
def cancel(job_id: str, as_json: bool) -> None:
    """Stop a job. A running one ends its step and saves."""
    job = _jobs().cancel(job_id)
    print_result(job, f"{job.id} {'will stop once it has saved' if job.state == 'running' else job.state}", as_json)


@jobs.command()
@click.argument("job_id")
@json_option
def delete(job_id: str, as_json: bool) -> None:
    """Delete a job that has ended. Its runs and checkpoints stay."""
    _jobs().delete(job_id)
    print_result({"deleted": job_id}, f"Deleted {job_id}.", as_json)


def _jobs() -> JobClient:
    return service().create_job_client()
