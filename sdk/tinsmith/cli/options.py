"""Commands that take a recipe's typed settings, from flags or from a file."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from ..data import Data
from ..errors import BadRequestError
from ..flags import flag_name, flags_of, settings_from
from ..recipes.parts.settings import Settings
from ._grid import Grid, grid_of_flags, grid_of_table
from ._names import CHECKPOINT, MODEL_SETTINGS
from ._settings_file import by_setting, read_table, typed

JSON = click.Option(["--json", "as_json"], is_flag=True, help="Print JSON.")
DATA = click.Argument(["data"], nargs=-1, required=True)
FILE = click.Argument(["file"], type=click.Path(path_type=Path))

_CONFIG = "A TOML file of settings, such as `batch-size = 4`. Flags override it."
_SWEEP = "Train a run for each value at once, in folders of --out: learning-rate=1e-4,3e-4. Repeat it for a grid."


def command_for(
    kind: type[Settings],
    name: str,
    about: str,
    act: Callable[..., object],
    *more: click.Parameter,
    sweeps: bool = False,
    often_swept: Sequence[str] = (),
) -> click.Command:
    """`act` is given the settings, and the other parameters by name. With `sweeps`, it is also given a `grid`.

    A setting that is `often_swept` also has a flag `--sweep-NAME VALUE`.
    """
    flags = {str(flag.name): flag for flag in sorted(flags_of(kind, _special), key=lambda flag: not flag.required)}

    def load(context: click.Context, _: click.Parameter, path: Path | None) -> Grid:
        table = read_table(path) if path else {}
        try:
            grid = grid_of_table(table.pop("sweep", {}), flags) if sweeps else {}
            _add_defaults(context, {key: typed(flags[key], value) for key, value in by_setting(table, flags).items()})
        except BadRequestError as error:
            raise BadRequestError(f"{path}: {error.message}") from None
        return _standing_in(context, grid)

    def parse(context: click.Context, _: click.Parameter, given: tuple[str, ...]) -> Grid:
        return _standing_in(context, grid_of_flags(given, flags))

    def run(config: Grid, sweep: Grid | None = None, **given: Any) -> None:
        if extra := (context := click.get_current_context()).args:
            advice = "; quote a glob, or give --data before each file" if "data" in flags else ""
            raise click.UsageError(f"Got unexpected extra argument ({extra[0]}){advice}")
        swept = dict(sweep or {})
        for key in often_swept:
            if values := given.pop(f"sweep_{key}"):
                swept[key] = [*swept.get(key, ()), *values]
        grid = _merged(context, config, swept)
        others = {key: value for key, value in given.items() if key not in flags} | ({"grid": grid} if sweeps else {})
        act(settings_from(kind, given | {key: values[0] for key, values in grid.items()}), **others)

    own = [click.Option(["--config"], type=Path, metavar="FILE", is_eager=True, callback=load, help=_CONFIG)]
    if sweeps:
        own.append(
            click.Option(["--sweep"], metavar="NAME=VALUES", multiple=True, is_eager=True, callback=parse, help=_SWEEP)
        )
    for key in often_swept:
        short = f"Short for --sweep {key}=VALUE. May be repeated."
        own.append(click.Option([flag_name(f"sweep_{key}")], type=flags[key].type, multiple=True, help=short))
    parameters = [*flags.values(), *own, *more]
    return click.Command(name, {"show_default": True, "allow_extra_args": True}, run, parameters, help=about)


def _add_defaults(context: click.Context, values: dict[str, Any]) -> None:
    context.default_map = {**(context.default_map or {}), **values}


def _standing_in(context: click.Context, grid: Grid) -> Grid:
    """A required setting that is swept needs no flag."""
    _add_defaults(context, {name: values[0] for name, values in grid.items()})
    return grid


def _merged(context: click.Context, of_file: Grid, of_flags: Grid) -> Grid:
    """The command line overrides the file, whether it sweeps a setting or fixes it."""
    fixed = {name for name in context.params if context.get_parameter_source(name) is ParameterSource.COMMANDLINE}
    if both := fixed & of_flags.keys():
        raise BadRequestError(f"{flag_name(min(both))} is also swept; give only one of the two")
    return {name: values for name, values in of_file.items() if name not in fixed} | of_flags


def _special(name: str, hint: Any) -> dict[str, Any]:
    if name in MODEL_SETTINGS:
        return {"type": CHECKPOINT}
    if hint not in (Data, Data | None):
        return {}
    return {"type": str, "multiple": True, "required": hint == Data, "metavar": "DATA"}
