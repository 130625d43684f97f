"""`tinsmith worker`. It joins the CLI through an entry point, and imports the worker only when it runs."""

import click

from tinsmith._requirements import require_extra
from tinsmith_store.settings import (
    EngineSettings,
    LeaseSettings,
    ModelSettings,
    ProbeSettings,
    RedisSettings,
    StoreSettings,
    WorkerSettings,
    server_command,
)

from .allocator import restart_with_tunables


@server_command
def worker(
    models: ModelSettings,
    store: StoreSettings,
    redis: RedisSettings,
    lease: LeaseSettings,
    probe: ProbeSettings,
    settings: WorkerSettings,
    engine: EngineSettings,
) -> None:
    """Join a cluster, and serve one base model on one device."""
    require_extra("worker")
    model, *more = models.require_some()
    if more:
        raise click.UsageError(f"a worker holds one base model, but was given {1 + len(more)}; choose with --model")
    restart_with_tunables()
    from .cluster import run

    run(model, store, redis, lease, probe, settings, engine)
