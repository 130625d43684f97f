"""`tinsmith completion`, and the completion of names and ids from the service."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress

import click
from click.shell_completion import get_completion_class

from ..clients.service import ServiceClient
from ..errors import TinsmithError
from ..types import TrainingRun

PATIENCE_SECONDS = 1
OFFERED = 200
_WORD = re.compile(r"\w[\w.,+=@/-]*")
"""A name that is safe to offer, since bash inserts it without quotes."""

Completer = Callable[[click.Context, click.Parameter, str], list[str]]


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print a shell's completion script.

    \b
    bash, zsh: eval "$(tinsmith completion bash)"
    fish:      tinsmith completion fish | source
    """
    script = get_completion_class(shell)
    assert script is not None
    click.echo(script(click.get_current_context().find_root().command, {}, "tinsmith", "_TINSMITH_COMPLETE").source())


def _asking(ask: Callable[[ServiceClient], Iterable[str]]) -> Completer:
    def complete(context: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
        with suppress(TinsmithError), ServiceClient(retry_seconds=0) as service:  # Completion cannot show errors.
            return [each for each in dict.fromkeys(ask(service)) if each.startswith(typed)]
        return []

    return complete


@_asking
def run_ids(service: ServiceClient) -> Iterable[str]:
    """Names, and then ids."""
    return _names_and_ids(_newest_runs(service))


@_asking
def runs_and_sweeps(service: ServiceClient) -> Iterable[str]:
    runs = _newest_runs(service)
    return [*filter(_WORD.fullmatch, (run.record.sweep for run in runs)), *_names_and_ids(runs)]


def _newest_runs(service: ServiceClient) -> list[TrainingRun]:
    return service.create_rest_client().list_training_runs(OFFERED).result(PATIENCE_SECONDS).training_runs


def _names_and_ids(runs: list[TrainingRun]) -> list[str]:
    return [*filter(_WORD.fullmatch, (run.record.name for run in runs)), *(run.training_run_id for run in runs)]


@_asking
def checkpoint_paths(service: ServiceClient) -> Iterable[str]:
    found = service.create_rest_client().list_user_checkpoints(OFFERED).result(PATIENCE_SECONDS)
    return (checkpoint.path for checkpoint in found.checkpoints)


@_asking
def model_names(service: ServiceClient) -> Iterable[str]:
    found = service.create_rest_client().get_server_capabilities().result(PATIENCE_SECONDS)
    return (model.model_name for model in found.supported_models)


@_asking
def worker_ids(service: ServiceClient) -> Iterable[str]:
    return (worker.worker_id for worker in service.create_admin_client().list_workers().result(PATIENCE_SECONDS))


@_asking
def key_ids(service: ServiceClient) -> Iterable[str]:
    return (key.key_id for key in service.create_admin_client().list_api_keys().result(PATIENCE_SECONDS))
