"""The kinds of value that settings take."""

import math
import re
from contextlib import suppress
from dataclasses import field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import click

# libpq takes a list of hosts, each with its own port, which `urlsplit` cannot parse. A raw @ or / in a password is
# rejected: part of the password would be read as a host or a database name, and so appear in messages.
_HOST = r"(\[[^]/@]+\]|[^][:,/?@]*)(:0*[1-9]\d{0,4}|:)?"
_LIBPQ_URL = re.compile(rf"postgres(ql)?://([^/@]*@)?{_HOST}(,{_HOST})*(/[^?@]*)?(\?.*)?")


def setting(kind: "click.ParamType[Any]", default: Any, help: str, **option: Any) -> Any:
    """A dataclass field that is also a flag. `option` goes to `click.Option`."""
    metadata = {"about": help, "click": {"type": kind} | option}
    if callable(default):
        return field(default_factory=default, metadata=metadata)
    return field(default=default, metadata=metadata)


class Number(click.FloatRange):
    """A `FloatRange` that rejects NaN and infinity."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not math.isfinite(number := super().convert(value, param, ctx)):
            self.fail(f"{value} is not a finite number.", param, ctx)
        return number


class Url(click.types.StringParamType):
    """Its errors never quote the value, which may hold a password."""

    name = "url"

    def __init__(self, example: str, *schemes: str, needs_host: bool = True) -> None:
        self._example, self._schemes, self._needs_host = example, schemes, needs_host

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        with suppress(ValueError):
            if self._fits(url := str(value).strip()):
                return url
        message = f"expected a URL such as {self._example}, with special characters percent-encoded."
        raise click.BadParameter(message, ctx, param)

    def _fits(self, url: str) -> bool:
        if (scheme := url.partition(":")[0].lower()) not in self._schemes:
            return False
        if scheme.startswith("postgres"):
            return bool(_LIBPQ_URL.fullmatch(url))
        parts = urlsplit(url)
        return parts.port != 0 and bool(parts.path if scheme == "unix" else parts.hostname or not self._needs_host)


PORT = click.IntRange(0, 65535)
SECONDS = Number(0, min_open=True)
COUNT = click.IntRange(1)
DTYPE = click.Choice(["float32", "bfloat16"])
QUANTIZE = click.Choice(["int8", "int4"])
RANKS = click.IntRange(1, 1024)
PARALLEL = click.Choice(["tensor", "data"])
BASE_WEIGHTS = click.Choice(["replicated", "sharded"])
ROLE = click.Choice(["train", "sample", "both"])
FILE = click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path)
FOLDER = click.Path(file_okay=False, resolve_path=True, path_type=Path)
