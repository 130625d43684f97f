"""`tinsmith worker` and `doctor`. They join the CLI through entry points, and import the rest only when they run."""

import click

from tinsmith._requirements import require_extra
from tinsmith.cli._output import json_option, print_json, printable
from tinsmith_store.settings import (
    DoctorSettings,
    EngineSettings,
    HomeSettings,
    LeaseSettings,
    ModelSettings,
    ProbeSettings,
    RedisSettings,
    RoleSettings,
    StoreSettings,
    WorkerSettings,
    server_command,
)

from .allocator import restart_with_tunables


@server_command
def worker(
    models: ModelSettings,
    role: RoleSettings,
    store: StoreSettings,
    redis: RedisSettings,
    lease: LeaseSettings,
    probe: ProbeSettings,
    settings: WorkerSettings,
    engine: EngineSettings,
) -> None:
    """Join a cluster, and serve one base model."""
    require_extra("worker")
    model, *more = models.require_some()
    if more:
        raise click.UsageError(f"a worker holds one base model, but was given {1 + len(more)}; choose with --model")
    restart_with_tunables()
    from .cluster import run

    run(model, role.role, store, redis, lease, probe, settings, engine)


@json_option
@server_command
def doctor(models: ModelSettings, home: HomeSettings, settings: DoctorSettings) -> None:
    """Check this machine, and say how to fix it.

    It checks the device, database, queue, storage and models that a service would use with the same settings, and the
    service that TINSMITH_URL names. With any of a cluster's URLs set, it checks those instead of the home.
    """
    from .doctor import examine

    context, findings = click.get_current_context(), []
    for finding in examine(models.names, home.home, settings):
        findings.append(finding)
        if not context.params["as_json"]:
            colour = {"ok": "green", "failed": "red"}.get(finding.state)
            click.echo(f"{click.style(f'{finding.state:8}', colour)}{finding.check:10}{printable(finding.found)}")
            if finding.fix:
                click.echo(f"{'':18}-> {finding.fix}")
    if context.params["as_json"]:
        print_json(findings)
    context.exit(int(any(finding.state == "failed" for finding in findings)))
