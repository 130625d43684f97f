"""The embedded service's settings."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class EngineSettings:
    """Passed on to the worker's `EngineConfig`. None lets it choose."""

    device: str | None
    dtype: str | None
    pass_tokens: int | None
    kv_cache_tokens: int | None
    activation_bytes: int | None


@dataclass(frozen=True)
class WorkerSettings:
    """Passed on to the worker's class of the same name."""

    snapshot_seconds: float
    resident_runs: int
    offload_mib: float | None


@dataclass(frozen=True)
class Settings:
    models: tuple[str, ...]
    home: Path
    host: str
    http_port: int
    grpc_port: int
    sampler_idle_seconds: float
    worker: WorkerSettings
    engine: EngineSettings
