"""`tinsmith models`."""

from operator import attrgetter
from typing import Any

import click

from ..types import ModelState
from ._clients import admin
from ._completion import model_names
from .output import Columns, json_option, list_by_default, print_all, print_result

COLUMNS: Columns[ModelState] = {
    "name": attrgetter("name"),
    "state": attrgetter("state"),
    "context": attrgetter("context_length"),
    "from": lambda model: ", ".join(["--model"] * model.named_at_start + ["added"] * model.added),
    "options": lambda model: " ".join(f"{name}={value}" for name, value in model.options.items()),
    "reason": attrgetter("reason"),
}


@click.group(invoke_without_command=True)
@json_option
@click.pass_context
def models(context: click.Context, as_json: bool) -> None:
    """Show, add or remove base models.

    Without a command, it lists them.
    """
    list_by_default(context, list_models, as_json)


@models.command("list")
@json_option
def list_models(as_json: bool) -> None:
    """Show the base models and how they stand."""
    print_all(admin().list_models().result(), COLUMNS, as_json)


@models.command()
@click.argument("name")
@click.option("--device", help="A torch device, such as cuda:1.")
@click.option("--dtype", type=click.Choice(["float32", "bfloat16"]), help="Of the base model.")
@click.option("--quantize", type=click.Choice(["int8", "int4", "none"]), help="Keep the base model in 8 or 4 bits.")
@click.option("--ranks", type=int, help="Processes that share the model, each with a device of its own.")
@click.option("--parallel", type=click.Choice(["tensor", "data"]), help="Whether ranks share a pass or have their own.")
@click.option("--tensor-ranks", type=int, help="With --parallel data, how many ranks compute each pass together.")
@click.option("--base-weights", type=click.Choice(["replicated", "sharded"]), help="With --parallel data.")
@click.option("--pass-tokens", type=int, help="New tokens in one pass.")
@click.option("--kv-cache-tokens", type=int, help="A fixed size for the KV cache.")
@click.option("--activation-mib", type=int, help="What a training pass may keep.")
@click.option("--resident-runs", type=int, help="Runs whose state is on the device.")
@click.option("--offload-mib", type=float, help="Host memory for the state of further runs.")
@click.option("--snapshot-seconds", type=float, help="A run's compute time between snapshots.")
@click.option("--revision", help="A branch, tag or commit of a model from the hub.")
@click.option("--accept-base", metavar="OLD:NEW", help="Go on with a model that has changed, as its refusal says.")
@json_option
def add(name: str, as_json: bool, **options: Any) -> None:
    """Serve another model from now on, also after a restart. For operators.

    NAME is a hub id, or the absolute path of a folder on the service's machine. An option that is left out takes the
    value that `tinsmith serve` has. The command waits until the model is ready. After Ctrl-C the service goes on
    loading it, unless you remove it.
    """
    model = admin().add_model(name, **options).result()
    print_result(model, f"{name} is ready, with a context of {model.context_length:,} tokens.", as_json)


@models.command()
@click.argument("name", shell_complete=model_names)
@click.option("--force", is_flag=True, help="Even with open runs or samples. Calls that have not ended fail.")
@json_option
def remove(name: str, force: bool, as_json: bool) -> None:
    """Stop serving a model, and keep its runs and checkpoints. For operators."""
    named = admin().remove_model(name, force=force).result()
    advice = " Take it out of the service's --model too, or the next start serves it again." if named else ""
    print_result({"removed": name, "named_at_start": named}, f"Removed {name}.{advice}", as_json)
