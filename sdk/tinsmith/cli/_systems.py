"""The root command on Windows and macOS."""

import sys
from importlib.metadata import EntryPoint
from typing import Any

import click

from ..systems import IS_LINUX, require_linux, terminal
from ._exits import INTERRUPTED

_SERVERS = ("tinsmith_service", "tinsmith_worker")


class Portable(click.Group):
    def main(self, *args: Any, **options: Any) -> Any:
        if sys.platform == "win32":
            terminal.use_utf8()
            terminal.leave_on_second_interrupt(INTERRUPTED)
        # click would expand globs and variables in every argument on Windows, even in a quoted prompt.
        options["windows_expand_args"] = False
        return super().main(*args, **options)


def load(entry: EntryPoint) -> click.Command:
    """The servers' code is not imported on other systems than Linux. Their commands say why instead."""
    if IS_LINUX or entry.module.partition(".")[0] not in _SERVERS:
        command: click.Command = entry.load()
        return command
    return click.Command(
        entry.name,
        {"ignore_unknown_options": True, "allow_extra_args": True},
        lambda: require_linux(f"tinsmith {entry.name}"),
        help="Needs Linux, as all the servers' commands do.",
    )
