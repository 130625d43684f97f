"""What a tracker is given, and what it must do."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from ....types import RunEnding


class Line(NamedTuple):
    step: int
    metrics: Mapping[str, float]
    time: float


@dataclass(frozen=True)
class TrackedRun:
    name: str
    recipe: str
    sweep: str | None
    settings: Mapping[str, Any]
    folder: Path
    next_step: int
    """The first step that the folder has no metrics for."""


class Tracker(Protocol):
    """Its constructor raises if a key is missing. An instance has one run, and uses no library's global run."""

    def begin(self, run: TrackedRun, known_id: str | None) -> tuple[str, int | None]:
        """Continue the run `known_id`, or start one. Returns its id and, if it can tell, the first step it lacks."""

    def log(self, lines: Sequence[Line]) -> None:
        """After an error, it is called with the same lines again."""

    def end(self, ending: RunEnding, reason: str) -> None: ...
