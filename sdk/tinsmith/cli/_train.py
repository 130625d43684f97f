"""`tinsmith train`."""

import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from typing import Any, TypeVar

import click

from ..clients.service import ServiceClient
from ..errors import TinsmithError
from ..recipes import sweep
from ..recipes.parts import Config, Outcome
from ..recipes.parts.config import LoopConfig
from ..recipes.registry import RECIPES
from ._compare import print_comparison
from ._exits import leaving_at_once
from ._grid import Grid
from ._jobs import DETACH, detach
from .options import JSON, command_for
from .output import print_json

T = TypeVar("T", bound=Outcome)

AT_ONCE = click.Option(
    ["--at-once"], type=click.IntRange(1), default=sweep.AT_ONCE, help="The most runs of a sweep at a time."
)


def run_recipe(
    recipe: Callable[[Any, ServiceClient], T], config: LoopConfig, as_json: bool, grid: Grid, at_once: int
) -> T | None:
    """Returns the outcome of a lone run."""
    with leaving_at_once(), ServiceClient() as service:
        if grid:
            _print_sweep(sweep.train(recipe, config, service, grid, at_once), as_json)
            return None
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


def _train(method: str, config: Config, detached: bool, as_json: bool, grid: Grid, at_once: int) -> None:
    if detached and at_once != AT_ONCE.default:
        raise click.UsageError("--at-once cannot be given with --detach, since the service decides how many jobs run")
    if detached:
        detach(method, config, grid, as_json)
    else:
        run_recipe(RECIPES[method][1], config, as_json, grid, at_once)


def _print_sweep(swept: sweep.Sweep[T], as_json: bool) -> None:
    """Only the best run's checkpoint goes to stdout, as a lone run's does."""
    best = swept.best
    if as_json:
        errors = {name: str(error) for name, error in swept.errors.items()}
        print_json({"best": best, "path": best and swept.outcomes[best].path, "runs": swept.outcomes, "errors": errors})
    elif swept.comparison:
        with redirect_stdout(sys.stderr):
            print_comparison(swept.comparison, as_json=False)
        if best:
            click.echo(swept.outcomes[best].path)
        for name, outcome in () if best else swept.outcomes.items():
            click.echo(f"{name}: {outcome.path}", err=True)
    if swept.errors:
        total, failures = len(swept.errors) + len(swept.outcomes), (f"\n{n}: {e}" for n, e in swept.errors.items())
        raise TinsmithError(f"{len(swept.errors)} of {total} runs failed{''.join(failures)}")


train = click.Group(
    "train",
    [
        command_for(kind, name, about, partial(_train, name), AT_ONCE, DETACH, JSON, sweeps=True)
        for name, (kind, _, about) in RECIPES.items()
    ],
    help="Train on your own file or environment, and print the checkpoint's path.",
)
