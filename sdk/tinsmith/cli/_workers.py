"""`tinsmith workers`."""

from collections.abc import Callable
from operator import attrgetter

import click

from ..types import Worker, WorkerLoad
from ._clients import admin
from ._completion import worker_ids
from .output import Columns, json_option, list_by_default, print_all, print_result


def _reading(show: Callable[[WorkerLoad], object]) -> Callable[[Worker], object]:
    return lambda worker: worker.load and show(worker.load)


COLUMNS: Columns[Worker] = {
    "id": attrgetter("worker_id"),
    "model": attrgetter("base_model"),
    "state": attrgetter("state"),
    "role": attrgetter("role"),
    "ranks": attrgetter("ranks"),
    "runs": attrgetter("runs"),
    "device": _reading(attrgetter("device")),
    "busy": _reading(lambda load: f"{load.busy_ratio:.0%}"),
    "memory_gb": _reading(lambda load: f"{load.memory_bytes / 1e9:.1f}/{load.memory_limit_bytes / 1e9:.1f}"),
    "kv_cache": _reading(lambda load: f"{load.kv_active_tokens / load.kv_limit_tokens:.0%}"),
    "resident": _reading(lambda load: f"{load.resident_runs}/{load.resident_runs_limit}"),
    "started": attrgetter("started_at"),
}


@click.group(invoke_without_command=True)
@json_option
@click.pass_context
def workers(context: click.Context, as_json: bool) -> None:
    """Show or drain workers. For operators.

    Without a command, it lists them.
    """
    list_by_default(context, list_workers, as_json)


@workers.command("list")
@json_option
def list_workers(as_json: bool) -> None:
    """Show the workers and their load."""
    print_all(admin().list_workers().result(), COLUMNS, as_json)


@workers.command()
@click.argument("worker_id", shell_complete=worker_ids)
@json_option
def drain(worker_id: str, as_json: bool) -> None:
    """Have a worker hand its runs over, end its samples and exit."""
    admin().drain_worker(worker_id).result()
    print_result({"draining": worker_id}, f"Draining {worker_id}.", as_json)
