"""Commands that take a recipe's typed settings."""

from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from ..data import Data
from ..flags import flags_of, settings_from
from ..recipes.parts.settings import Settings

JSON = click.Option(["--json", "as_json"], is_flag=True, help="Print JSON.")
DATA = click.Argument(["data"], nargs=-1, required=True)
FILE = click.Argument(["file"], type=click.Path(path_type=Path))


def command_for(
    kind: type[Settings], name: str, about: str, act: Callable[..., object], *more: click.Parameter
) -> click.Command:
    """`act` is given the settings, and the other parameters by name."""
    names = {each.name for each in fields(kind)}

    def run(**given: Any) -> None:
        if extra := click.get_current_context().args:
            advice = "; quote a glob, or give --data before each file" if "data" in names else ""
            raise click.UsageError(f"Got unexpected extra argument ({extra[0]}){advice}")
        act(settings_from(kind, given), **{name: value for name, value in given.items() if name not in names})

    flags = sorted(flags_of(kind, _for_data), key=lambda flag: not flag.required)
    return click.Command(name, {"show_default": True, "allow_extra_args": True}, run, [*flags, *more], help=about)


def _for_data(_: str, hint: Any) -> dict[str, Any]:
    if hint not in (Data, Data | None):
        return {}
    return {"type": str, "multiple": True, "required": hint == Data, "metavar": "DATA"}
