"""The service's commands. They join the CLI through entry points, and import the server only when they run."""

from pathlib import Path

import click

from tinsmith.errors import TinsmithError
from tinsmith.extras import require_extra
from tinsmith_store.process.settings import (
    EngineSettings,
    HomeSettings,
    IdleSettings,
    JobSettings,
    LeaseSettings,
    ListenSettings,
    LocalClusterSettings,
    ModelSettings,
    RedisSettings,
    Retention,
    StoreSettings,
    WorkerSettings,
    server_command,
)
from tinsmith_store.process.settings.kinds import FILE


@server_command
def serve(
    models: ModelSettings,
    home: HomeSettings,
    listen: ListenSettings,
    retention: Retention,
    jobs: JobSettings,
    worker: WorkerSettings,
    engine: EngineSettings,
) -> None:
    """Run the service and its workers on this machine."""
    require_extra("server")
    from tinsmith_store.store import DATABASE_FILE

    from .embedded.service import run

    # A home that has been served before may have added models, or be given one next.
    names = models.names if (home.home / DATABASE_FILE).exists() else models.require_some()
    run(names, home.home, listen, retention, jobs, worker, engine)


@server_command
def backup(home: HomeSettings) -> None:
    """Copy all that `tinsmith serve` has stored into one new FILE. The service may be running."""
    require_extra("api")
    from .embedded.backup import back_up

    file = click.get_current_context().params["file"]
    faults = back_up(home.home, file)
    click.echo(f"Wrote {file}, of {file.stat().st_size:,} bytes.")
    if faults:
        raise TinsmithError(f"the backup lacks {len(faults)} of the home's files; the first fault is that {faults[0]}")


@server_command
def restore(home: HomeSettings) -> None:
    """Make a new home from a FILE that `tinsmith backup` wrote."""
    require_extra("api")
    from .embedded.backup import restore_home

    restore_home(click.get_current_context().params["file"], home.home)
    click.echo(f"Restored {home.home}. Serve it with the same models, and attach to runs to go on with them.")


backup.params.append(click.Argument(["file"], type=click.Path(dir_okay=False, path_type=Path)))
restore.params.append(click.Argument(["file"], type=FILE))


@server_command
def api(
    models: ModelSettings, store: StoreSettings, redis: RedisSettings, listen: ListenSettings, idle: IdleSettings
) -> None:
    """Run one replica of a cluster's API.

    Without --model it offers every model that a worker has loaded.
    """
    require_extra("api")
    from .cluster.replica import run

    run(models.names, store, redis, listen, idle)


@server_command
def beat(store: StoreSettings, redis: RedisSettings, retention: Retention) -> None:
    """Run a cluster's housekeeping."""
    require_extra("api")
    from .cluster.beat import run

    run(store, redis, retention)


@server_command
def runner(store: StoreSettings, redis: RedisSettings, idle: IdleSettings, jobs: JobSettings) -> None:
    """Run the recipes that tenants hand to a cluster with --detach."""
    require_extra("api")
    from .cluster.runner import run

    run(store, redis, idle, jobs)


@server_command
def cluster(
    models: ModelSettings,
    size: LocalClusterSettings,
    home: HomeSettings,
    listen: ListenSettings,
    retention: Retention,
    jobs: JobSettings,
    lease: LeaseSettings,
    worker: WorkerSettings,
    engine: EngineSettings,
) -> None:
    """Run a whole cluster on this machine.

    It needs PostgreSQL, Redis and SeaweedFS installed, and starts its own of each.
    """
    require_extra("server")
    from .local.cluster import run

    run(models.require_some(), size, home.home, listen, retention, jobs, lease, worker, engine)


@server_command
def upgrade(store: StoreSettings) -> None:
    """Set up the database and the bucket, or bring them to this release."""
    require_extra("api")
    from tinsmith_store.connect import upgrade_store
    from tinsmith_store.tables import REVISION

    upgrade_store(store)
    click.echo(f"The database has schema {REVISION}, and its files are in {store.s3_url}.")


db = click.Group("db", [upgrade], help="Look after a cluster's database.")
