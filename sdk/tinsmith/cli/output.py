"""Prints records as a table or as JSON. Names come from other users, so control characters in them are escaped."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from datetime import datetime
from operator import methodcaller
from typing import Any, TypeVar

import click
from rich.cells import cell_len

from ..protocol.wire import printable
from ..types import TrainingRun

T = TypeVar("T")

Columns = Mapping[str, Callable[[T], object]]
"""How to get each cell from a record, by heading."""

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def print_all(records: Sequence[T], columns: Columns[T], as_json: bool) -> None:
    if as_json:
        print_json(records)
        return
    values = [[read(record) for read in columns.values()] for record in records]
    rows = [[printable(heading.upper()) for heading in columns], *([_cell(value) for value in row] for row in values)]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    numeric = [any(type(row[index]) in (int, float) for row in values) for index in range(len(columns))]
    # Nothing is wrapped or cut to fit, so that ids can be copied and rows can be searched.
    for row in rows:
        click.echo("  ".join(map(_pad, row, widths, numeric)).rstrip())


def print_table(headings: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """A row may end early."""
    records = [dict(zip(headings, row, strict=False)) for row in rows]
    print_all(records, {heading: methodcaller("get", heading) for heading in headings}, as_json=False)


def print_one(record: T, columns: Columns[T], as_json: bool) -> None:
    if as_json:
        print_json(record)
    else:
        print_all([record], columns, as_json=False)


def print_fields(fields: Mapping[str, object], as_json: bool) -> None:
    """One record, a field to a line."""
    if as_json:
        print_json(fields)
        return
    width = max(cell_len(printable(name)) for name in fields)
    for name, value in fields.items():
        click.echo(f"{_pad(printable(name), width, numeric=False)}  {_cell(value)}")


def print_result(value: object, line: str, as_json: bool) -> None:
    """What a command did, as JSON or in one line."""
    if as_json:
        print_json(value)
    else:
        click.echo(printable(line))


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2, default=_plain))


def list_by_default(context: click.Context, listing: click.Command, as_json: bool) -> None:
    """The body of a group that lists its things when it is given no command."""
    if context.invoked_subcommand is None:
        context.invoke(listing, as_json=as_json)
    elif as_json:
        raise click.UsageError(f"put --json after {context.invoked_subcommand}")


def steps_of(run: TrainingRun) -> int | str:
    planned = run.record.planned_steps
    return run.steps if planned is None else f"{run.steps:,}/{planned:,}"


def _cell(value: object) -> str:
    if isinstance(value, datetime):
        return f"{value:%Y-%m-%dT%H:%M:%SZ}"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, float):
        return f"{value:.4g}"
    return printable(str(value)) if value else "-"


def _pad(text: str, width: int, numeric: bool) -> str:
    padding = " " * (width - cell_len(text))
    return padding + text if numeric else text + padding


def _plain(value: Any) -> object:
    return value.isoformat() if isinstance(value, datetime) else asdict(value)
