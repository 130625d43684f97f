"""`--config FILE`: a command's settings from TOML."""

import difflib
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from ..errors import BadRequestError
from ..protocol.wire import show

Flags = Mapping[str, click.Option]
"""By the name of their setting."""

_BACKSLASHES = "write a path with / or in single quotes, since a backslash in double quotes begins an escape"


def read_table(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise BadRequestError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise BadRequestError(f"{path} is not in UTF-8, as TOML must be") from None
    except (ValueError, RecursionError) as error:
        advice = f"; {_BACKSLASHES}" if re.search("escaped|hex value", str(error), re.I) else ""
        raise BadRequestError(f"{path} is not TOML: {error}{advice}") from None


def by_setting(table: Mapping[str, Any], flags: Flags) -> dict[str, Any]:
    """A key may have `-` or `_` between its words."""
    found = {}
    for key, value in table.items():
        if (name := setting_named(key, flags)) in found:
            raise BadRequestError(f"{key} is given twice")
        found[name] = value
    return found


def setting_named(key: str, flags: Flags) -> str:
    if (name := key.replace("-", "_")) in flags:
        return name
    close = difflib.get_close_matches(name.lower(), flags, 1)
    hint = f"did you mean {close[0].replace('_', '-')}?" if close else "--help lists the settings"
    raise BadRequestError(f"there is no setting {show(key)}; {hint}")


def typed(flag: click.Option, value: Any) -> Any:
    """A TOML value as the flag would give it. click alone would read 2.5 as 2, and true as 1."""
    if flag.multiple:
        return tuple(_one(flag, each) for each in (value if isinstance(value, list) else [value]))
    return _one(flag, value)


def _one(flag: click.Option, value: Any) -> Any:
    key, is_path = flag.opts[0][2:], isinstance(flag.type, click.Path)
    kinds, words = {
        "boolean": ((bool,), "true or false"),
        "integer": ((int,), "a whole number"),
        "float": ((int, float), "a number"),
    }.get(flag.type.name, ((str,), "text in quotes"))
    if type(value) not in kinds:
        raise BadRequestError(f"{key} is {show(value)}; it must be {words}" + ", or a list of such" * flag.multiple)
    if (is_path or flag.metavar == "DATA") and re.search(r"[\x00-\x1f]", value):
        raise BadRequestError(f"{key} is {show(value)}, which has a control character; {_BACKSLASHES}")
    return converted(flag, value)


def converted(flag: click.Option, value: Any) -> Any:
    """No shell has seen the value, so `~` is expanded here."""
    try:
        result = flag.type.convert(value, flag, None)
        return result.expanduser() if isinstance(result, Path) else result
    except (click.BadParameter, RuntimeError, OverflowError) as error:
        raise BadRequestError(f"{flag.opts[0][2:]} cannot be {show(value)}: {error}") from None
