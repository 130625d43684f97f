"""The settings of every server command. It imports nothing heavy, so that `--help` works without the extras."""

from .command import server_command
from .groups import (
    DoctorSettings,
    EngineSettings,
    HomeSettings,
    IdleSettings,
    JobSettings,
    LeaseSettings,
    ListenSettings,
    LocalClusterSettings,
    ModelSettings,
    ProbeSettings,
    RedisSettings,
    Retention,
    RoleSettings,
    StoreSettings,
    VllmSettings,
    WorkerSettings,
)

__all__ = [
    "DoctorSettings",
    "EngineSettings",
    "HomeSettings",
    "IdleSettings",
    "JobSettings",
    "LeaseSettings",
    "ListenSettings",
    "LocalClusterSettings",
    "ModelSettings",
    "ProbeSettings",
    "RedisSettings",
    "Retention",
    "RoleSettings",
    "StoreSettings",
    "VllmSettings",
    "WorkerSettings",
    "server_command",
]
