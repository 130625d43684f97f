"""`tinsmith checkpoint`."""

from dataclasses import asdict
from operator import attrgetter
from pathlib import Path

import click

from .._transport import decode
from .._transport.paging import read_all
from ..clients import _adapter_files, _export
from ..clients.rest import RestClient
from ..protocol.amounts import NO_LIMIT
from ..runs.names import checkpoints_of
from ..types import Checkpoint
from ._clients import connection, rest
from ._completion import checkpoint_paths, run_ids
from ._names import CHECKPOINT, ONLY_CHECKPOINT
from ._values import duration
from .output import Columns, json_option, print_all, print_fields, print_one, print_result

COLUMNS: Columns[Checkpoint] = {
    "path": attrgetter("path"),
    "model": attrgetter("base_model"),
    "bytes": attrgetter("size_bytes"),
    "created": attrgetter("time"),
    "expires": attrgetter("expires_at"),
    "public": attrgetter("public"),
}


@click.group()
def checkpoint() -> None:
    """Look after checkpoints, and move adapters in and out."""


@checkpoint.command("list")
@click.option("--run", help="Only those of the run with this name or id.", shell_complete=run_ids)
@json_option
def list_checkpoints(run: str | None, as_json: bool) -> None:
    """Show your tenant's checkpoints, newest first."""
    client = rest()
    if run is None:
        found = read_all(
            lambda page: client.list_user_checkpoints(page.limit, page.offset).result().checkpoints,
            lambda each: each.path,
        )
    else:
        found = checkpoints_of(client, run)
    print_all(found, COLUMNS, as_json)


@checkpoint.command()
@click.argument("path", type=CHECKPOINT, shell_complete=checkpoint_paths)
@json_option
def info(path: str, as_json: bool) -> None:
    """Show a checkpoint and the shape of its adapter."""
    client = rest()
    found, shape = client.get_checkpoint(path).result(), client.get_weights_info_by_tinker_path(path).result()
    print_fields(asdict(found) | asdict(shape), as_json)


@checkpoint.command()
@click.argument("path", type=CHECKPOINT, shell_complete=checkpoint_paths)
@click.argument("out", type=click.Path(path_type=Path))
@click.option("--merge", is_flag=True, help="Write a whole transformers model with its tokenizer. Needs torch.")
@click.option("--gguf", is_flag=True, help="Write a whole model for llama.cpp and Ollama. OUT may be NAME.gguf.")
@click.option("--base-model", help="Its name or folder on this machine. Default: the service's name for it.")
@click.option("--dtype", type=click.Choice(_export.GGUF_DTYPES), help="Of a whole model. Default: float32.")
@json_option
def export(
    path: str, out: Path, merge: bool, gguf: bool, base_model: str | None, dtype: str | None, as_json: bool
) -> None:
    """Write a PEFT adapter or a whole model, with a model card, into a new or empty folder."""
    written = _export.export(connection(), path, out, merge, gguf, base_model, dtype)
    folder, files = written.folder, written.files
    print_result({"folder": str(folder), "files": files}, f"Wrote {', '.join(files)} to {folder}.", as_json)


@checkpoint.command("import")
@click.argument("folder", type=click.Path(path_type=Path))
@click.option("--base-model", help="The service's name for it. Default: the one in the adapter's config.")
@click.option("--name", help="The checkpoint's name. Default: imported.")
@json_option
def import_adapter(folder: Path, base_model: str | None, name: str | None, as_json: bool) -> None:
    """Store a PEFT adapter, and print the path to train from."""
    made = decode.checkpoint(_adapter_files.upload(connection(), folder, base_model=base_model, name=name))
    print_result(made, made.path, as_json)


@checkpoint.command()
@click.argument("path", type=CHECKPOINT, shell_complete=checkpoint_paths)
@click.option("--expires-in", type=duration, metavar="DURATION", help="Such as 12h or 30d. Default: never.")
@json_option
def copy(path: str, expires_in: int | None, as_json: bool) -> None:
    """Copy one of yours or a public one, and print the copy's path."""
    client = rest()
    made = client.get_checkpoint(client.copy_weights(path, ttl_seconds=expires_in).result()).result()
    print_result(made, made.path, as_json)


@checkpoint.command()
@click.argument("path", type=ONLY_CHECKPOINT, shell_complete=checkpoint_paths)
@json_option
def publish(path: str, as_json: bool) -> None:
    """Let every tenant that knows the path use it."""
    (client := rest()).publish_checkpoint_from_tinker_path(path).result()
    _show(client, path, as_json)


@checkpoint.command()
@click.argument("path", type=ONLY_CHECKPOINT, shell_complete=checkpoint_paths)
@json_option
def unpublish(path: str, as_json: bool) -> None:
    """Make it your tenant's alone again."""
    (client := rest()).unpublish_checkpoint_from_tinker_path(path).result()
    _show(client, path, as_json)


@checkpoint.command("set-ttl")
@click.argument("path", type=ONLY_CHECKPOINT, shell_complete=checkpoint_paths)
@click.argument("ttl")
@json_option
def set_ttl(path: str, ttl: str, as_json: bool) -> None:
    """Have it deleted after TTL, such as 12h or 30d. With none, keep it."""
    seconds = None if ttl.lower() == NO_LIMIT else duration(ttl)
    (client := rest()).set_checkpoint_ttl_from_tinker_path(path, seconds).result()
    _show(client, path, as_json)


@checkpoint.command()
@click.argument("path", type=ONLY_CHECKPOINT, shell_complete=checkpoint_paths)
@json_option
def delete(path: str, as_json: bool) -> None:
    """Delete it. Runs that were started from it keep working, and so do its owner's samplers."""
    rest().delete_checkpoint_from_tinker_path(path).result()
    print_result({"deleted": path}, f"Deleted {path}.", as_json)


def _show(client: RestClient, path: str, as_json: bool) -> None:
    print_one(client.get_checkpoint(path).result(), COLUMNS, as_json)
