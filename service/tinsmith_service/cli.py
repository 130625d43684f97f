"""`tinsmith serve`. It joins the CLI through an entry point, and imports the server only when it runs."""

import logging
from pathlib import Path
from typing import Any

import click

from tinsmith._local import DEFAULT_GRPC_PORT, default_home
from tinsmith._requirements import require_server

from .settings import EngineSettings, Settings, WorkerSettings

PORT = click.IntRange(0, 65535)
SECONDS = click.FloatRange(0, min_open=True)


@click.command(context_settings={"show_default": True})
@click.option(
    "--model",
    "models",
    multiple=True,
    required=True,
    metavar="NAME_OR_FOLDER",
    help="A base model, from the Hugging Face hub or a folder. Repeat for more.",
)
@click.option(
    "--home",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    default=default_home,
    show_default="$TINSMITH_HOME or ~/.tinsmith",
    help="Where the database, checkpoints and admin key are kept.",
)
@click.option("--host", default="127.0.0.1", help="The address to listen on.")
@click.option("--http-port", type=PORT, default=8700, help="0 picks a free port.")
@click.option("--grpc-port", type=PORT, default=DEFAULT_GRPC_PORT, help="0 picks a free port.")
@click.option("--snapshot-seconds", type=SECONDS, default=30.0, help="A run's compute time between snapshots.")
@click.option("--sampler-idle-seconds", type=SECONDS, default=3600.0, help="When an unused, unnamed sampler closes.")
@click.option("--resident-runs", type=click.IntRange(1), default=16, help="Runs whose state is on the device.")
@click.option(
    "--offload-mib",
    type=click.FloatRange(0, 2**40),
    show_default="0 on a CPU, else a quarter of host memory",
    help="Host memory for the state of further runs. The rest is in storage.",
)
@click.option("--device", show_default="cuda if present, else cpu", help="A torch device, such as cuda:1.")
@click.option(
    "--dtype", type=click.Choice(["float32", "bfloat16"]), show_default="by device", help="Of the base model."
)
@click.option("--pass-tokens", type=click.IntRange(1), show_default="by device", help="New tokens in one pass.")
@click.option("--kv-cache-tokens", type=click.IntRange(2), show_default="by memory", help="The KV cache's size.")
@click.option(
    "--activation-mib",
    type=click.IntRange(1, 2**40),
    show_default="by memory",
    help="What a training pass may keep. One that needs more recomputes layers.",
)
def serve(
    models: tuple[str, ...],
    snapshot_seconds: float,
    resident_runs: int,
    offload_mib: float | None,
    device: str | None,
    dtype: str | None,
    pass_tokens: int | None,
    kv_cache_tokens: int | None,
    activation_mib: int | None,
    **options: Any,
) -> None:
    """Run the service and its workers on this machine."""
    require_server()
    from .embedded import run

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("tinsmith_service").setLevel(logging.INFO)
    worker = WorkerSettings(snapshot_seconds, resident_runs, offload_mib)
    engine = EngineSettings(device, dtype, pass_tokens, kv_cache_tokens, activation_mib and activation_mib * 2**20)
    run(Settings(tuple(dict.fromkeys(models)), worker=worker, engine=engine, **options))
