"""`tinsmith train`."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import click

from ..clients.service import ServiceClient
from ..recipes.parts import Outcome
from ..recipes.parts.settings import Settings
from ..recipes.registry import RECIPES
from ._exits import leaving_at_once
from .options import JSON, command_for
from .output import print_json

T = TypeVar("T", bound=Outcome)


def run_recipe(recipe: Callable[[Any, ServiceClient], T], config: Settings, as_json: bool) -> T:
    with leaving_at_once(), ServiceClient() as service:
        outcome = recipe(config, service)
    if as_json:
        print_json(outcome)
        return outcome
    if outcome.stopped:
        click.echo(f"stopped after step {outcome.steps}: {outcome.stopped}", err=True)
    if outcome.best_path:
        click.echo(f"best on the held-out prompts: {outcome.best_path}", err=True)
    click.echo(outcome.path)
    return outcome


train = click.Group(
    "train",
    [
        command_for(kind, name, about, partial(run_recipe, recipe), JSON)
        for name, (kind, recipe, about) in RECIPES.items()
    ],
    help="Train on your own file or environment, and print the checkpoint's path.",
)
