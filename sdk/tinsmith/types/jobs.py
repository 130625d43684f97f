"""A recipe that the service runs."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from .catalog import TrainingRun

JobState = Literal["uploading", "queued", "running", "finished", "failed", "cancelled"]


@dataclass(frozen=True)
class Job:
    id: str
    name: str
    recipe: str
    owner: str
    state: JobState
    waiting_for: str | None
    run: TrainingRun | None
    """Its latest run, which has the progress and the metrics."""
    path: str | None
    """The result of a finished job, and otherwise its latest checkpoint."""
    steps: int | None
    """This and the next three fields are set once it has finished, as in a recipe's `Outcome`."""
    metrics: dict[str, float]
    best_path: str | None
    stopped: str | None
    error: str | None
    attempts: int
    created_at: datetime
    ended_at: datetime | None
    queue_place: int | None
    """A queued job's place among its tenant's queued jobs, from 1."""
