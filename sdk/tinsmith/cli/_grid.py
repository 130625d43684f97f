"""`--sweep NAME=VALUES`, and the table `[sweep]` of a settings file."""

import tomllib
from collections.abc import Iterable
from typing import Any

import click

from ..errors import BadRequestError
from ..protocol.wire import show
from ._settings_file import Flags, by_setting, converted, setting_named, typed

Grid = dict[str, list[Any]]


def grid_of_flags(given: Iterable[str], flags: Flags) -> Grid:
    """Values lie between commas, or in a TOML array. A name that comes again adds values."""
    grid: Grid = {}
    for each in given:
        key, _, text = each.partition("=")
        if not text:
            raise BadRequestError(f"--sweep is {show(each)}; write NAME=VALUES, as in learning-rate=1e-4,3e-4")
        flag = flags[name := setting_named(key, flags)]
        values = _listed(flag, _array(key, text)) if text.startswith("[") else _split(flag, text)
        grid.setdefault(name, []).extend(values)
    return grid


def grid_of_table(table: Any, flags: Flags) -> Grid:
    if not isinstance(table, dict):
        raise BadRequestError("sweep must be a table: write [sweep], and below it learning-rate = [1e-4, 3e-4]")
    return {name: _listed(flags[name], values) for name, values in by_setting(table, flags).items()}


def _array(key: str, text: str) -> Any:
    try:
        return tomllib.loads(f"values = {text}")["values"]
    except (ValueError, RecursionError):
        raise BadRequestError(f'{key} is swept over {show(text)}, which is no TOML array like ["a, b", "c"]') from None


def _listed(flag: click.Option, values: Any) -> list[Any]:
    if not isinstance(values, list) or not values:
        raise BadRequestError(f"{flag.opts[0][2:]} is swept over {show(values)}; give a list of values")
    return [_unset(flag) if _means_unset(flag, value) else typed(flag, value) for value in values]


def _split(flag: click.Option, text: str) -> list[Any]:
    def value(part: str) -> Any:
        if not part:
            raise BadRequestError(f"{flag.opts[0][2:]} is swept over {show(text)}, which has an empty value")
        if _means_unset(flag, part):
            return _unset(flag)
        return (converted(flag, part),) if flag.multiple else converted(flag, part)

    return [value(part.strip()) for part in text.split(",")]


def _means_unset(flag: click.Option, value: Any) -> bool:
    return value == "none" and not flag.required and (flag.multiple or flag.default in (None, ""))


def _unset(flag: click.Option) -> Any:
    return () if flag.multiple else flag.default
