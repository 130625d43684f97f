"""A worker's settings, beside those of its engine."""

from dataclasses import dataclass


@dataclass(frozen=True)
class WorkerSettings:
    snapshot_seconds: float
    resident_runs: int
    """Runs whose state is on the device."""
    offload_mib: float | None
    """Host memory for the state of further runs. None chooses by the device."""
