"""The `tinsmith` command. Other packages add commands through the `tinsmith.commands` entry points."""

from importlib.metadata import entry_points
from typing import Any

import click

from ._agents import agent, env, evaluation, optimization
from ._checkpoints import checkpoint
from ._completion import completion
from ._data import data
from ._exits import without_traceback
from ._jobs import jobs
from ._keys import keys
from ._models import models
from ._reports import audit, usage
from ._runs import runs
from ._sample import sample
from ._systems import Portable, load
from ._tenants import tenants
from ._train import train
from ._workers import workers

_ALIASES = {"checkpoints": "checkpoint"}


class _Commands(Portable):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted({*self.commands, *entry_points(group="tinsmith.commands").names})

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        for entry in entry_points(group="tinsmith.commands", name=cmd_name):
            return load(entry)
        return super().get_command(ctx, _ALIASES.get(cmd_name, cmd_name))

    def invoke(self, ctx: click.Context) -> Any:
        with without_traceback():
            return super().invoke(ctx)


train.add_command(agent)
_OWN = [
    train,
    data,
    env,
    evaluation,
    optimization,
    tenants,
    keys,
    runs,
    jobs,
    checkpoint,
    usage,
    audit,
    models,
    workers,
    sample,
    completion,
]


@click.group(cls=_Commands, commands=_OWN)
@click.version_option(package_name="tinsmith")
def main() -> None:
    """A self-hosted post-training service for language models.

    Commands that talk to a service read TINSMITH_URL, TINSMITH_API_KEY and TINSMITH_CA_FILE.

    Exit codes: 1 failed, 2 bad input, 3 key or role refused, 4 not found, 5 conflict, 6 over a quota, 7 service out of
    reach, 130 interrupted.
    """


@main.command(context_settings={"show_default": True})
@click.option("--seed", type=click.IntRange(0, 2**31), default=0, help="Fixes the data, the adapter and the samples.")
@click.option("--steps", type=click.IntRange(1), default=12, help="Steps of GRPO.")
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="A chat model's name or folder.")
@click.option("--stay", is_flag=True, help="Keep the service and its dashboard up afterwards, until Ctrl-C.")
def demo(seed: int, steps: int, model: str, stay: bool) -> None:
    """Start a service and teach a small model a task by RL."""
    from ..recipes.demo.run import run_demo

    run_demo(model, steps, seed, stay)
