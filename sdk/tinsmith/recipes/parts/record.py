"""What a recipe tells the service and the trackers about itself, and about how it ended."""

import json
import socket
from collections.abc import Mapping
from pathlib import Path

import tinsmith

from ...clients.recording import Recording, ending_of
from ...protocol.wire import printable
from ...types import RunEnding
from . import scope
from .config import LoopConfig
from .public import digest, public_settings
from .trackers import TrackedRun

MAX_NAME_CHARACTERS = 256


class Record:
    def __init__(self, method: str, config: LoopConfig, steps: int, done: int, digests: Mapping[str, str]) -> None:
        own, out = scope.current(), config.out.resolve()
        self._folder, self._steps, self._done = config.out, steps, done
        self._name, self._sweep = _label(own.name or out.name), own.sweep and _label(own.sweep)
        self._recipe, self._settings = own.recipe or method, own.settings or public_settings(config)
        # A resumed run inherits its series from the checkpoint, so the folder may have moved.
        self._series = None if done else own.series or series_of(out)
        self._data = digests.get("data") or digests.get("task file") or fingerprint(digests)
        self.held_out_fingerprint: str | None = None
        """Set it before making a trainer. Runs are comparable only if they are evaluated on the same rows."""
        self._open: list[Recording] = []
        self._ending: tuple[RunEnding, str] | None = None

    @property
    def ending(self) -> tuple[RunEnding, str]:
        """The first one given to `end`."""
        return self._ending or ("interrupted", "")

    def metadata(self, role: str) -> dict[str, str]:
        return {"recipe": self._recipe, "role": role, "name": self._name}

    def tracked(self) -> TrackedRun:
        settings = {**self._settings, "data_fingerprint": self._data}
        return TrackedRun(self._name, self._recipe, self._sweep, settings, self._folder, self._done and self._done + 1)

    def begin(self, trainer: tinsmith.TrainingClient, role: str, planned: bool) -> None:
        """Only a recipe's first trainer is `planned`, since the others' runs do not count the recipe's steps."""
        recording = trainer.record(
            self._name,
            recipe=self._recipe,
            role=role,
            settings=self._settings,
            planned_steps=self._steps if planned else None,
            start_step=self._done,
            data_fingerprint=self._data,
            held_out_fingerprint=self.held_out_fingerprint,
            sweep=self._sweep,
            series=self._series,
        )
        self._series = recording.record.series
        self._open.append(recording)

    def end(self, error: BaseException | None, stopped: str | None) -> None:
        ending = ending_of(error) if error or not stopped else ("finished", stopped)
        self._ending = self._ending or ending
        while self._open:
            self._open.pop().end(*ending)


def series_of(out: Path) -> str:
    return digest(f"{socket.gethostname()} {out.resolve()}", 32)


def _label(name: str) -> str:
    return printable(name)[-MAX_NAME_CHARACTERS:]


def fingerprint(value: object) -> str:
    return digest(json.dumps(value, default=str), 64)
