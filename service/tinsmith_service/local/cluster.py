"""A whole cluster on one machine: this process is its API, and starts and restarts all else."""

import asyncio
import logging
import os
import signal
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import product
from pathlib import Path

from tinsmith.errors import TinsmithError
from tinsmith.launch import is_ready
from tinsmith_store.connect import upgrade_store
from tinsmith_store.process.cores import thread_share
from tinsmith_store.process.settings import (
    EngineSettings,
    IdleSettings,
    JobSettings,
    LeaseSettings,
    ListenSettings,
    LocalClusterSettings,
    RedisSettings,
    Retention,
    StoreSettings,
    WorkerSettings,
)
from tinsmith_store.process.settings.command import as_flags

from ..cluster import replica
from ..home import locked
from .backing import Backing, connections_for, require_programs
from .program import LOOPBACK, Program, free_port

logger = logging.getLogger(__name__)

WATCH_SECONDS = 1


def run(
    models: Sequence[str],
    size: LocalClusterSettings,
    home: Path,
    listen: ListenSettings,
    retention: Retention,
    jobs: JobSettings,
    lease: LeaseSettings,
    worker: WorkerSettings,
    engine: EngineSettings,
) -> None:
    roles = ["train" if size.samplers else "both"] * size.workers + ["sample"] * size.samplers
    if clash := worker.vllm_clash(len(models) * len(roles), len(models) * (size.samplers or size.workers)):
        raise TinsmithError(clash)
    require_programs()
    # Until the API installs its own handler, treat SIGTERM like Ctrl-C, so that the children are stopped.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with locked(home), ExitStack() as stack:
        if os.geteuid() == 0:
            home.chmod(home.stat().st_mode | 0o011)  # PostgreSQL runs as another user, who must pass through.
        logger.info("starting PostgreSQL, Redis and SeaweedFS in %s", home / "cluster")
        connections = connections_for(2, len(models) * (size.workers + size.samplers), size.database_pool)
        backing = stack.enter_context(Backing(home / "cluster", connections))
        os.environ.update(given := backing.environment)
        store = StoreSettings(
            database_pool=size.database_pool,
            database_url=given["TINSMITH_DATABASE_URL"],
            s3_url=given["TINSMITH_S3_URL"],
            s3_endpoint_url=given["TINSMITH_S3_ENDPOINT_URL"],
        )
        upgrade_store(store)
        pool = f"--database-pool={size.database_pool}"
        flags, logs = [pool, *as_flags(lease, worker, engine)], backing.folder
        os.environ.update(thread_share(len(models) * len(roles) * (engine.ranks or 1)))
        workers = [
            _worker(f"worker-{number}", model, [f"--role={role}", *flags], logs, lease.drain_seconds)
            for number, (model, role) in enumerate(product(models, roles), 1)
        ]
        idle = IdleSettings(retention.sampler_idle_seconds, retention.run_idle_seconds)
        runner = _tinsmith("runner", ["runner", pool, *as_flags(idle, jobs)], logs)
        children = [*workers, runner, _tinsmith("beat", ["beat", *as_flags(retention)], logs)]
        stack.callback(_stop_all, children)
        for child in children:
            child.start()
        servers = [backing.postgres, backing.redis, backing.s3.master, backing.s3.relay, backing.s3]
        watch = partial(_watch, workers, [*servers, *children])
        replica.run(models, store, RedisSettings(given["TINSMITH_REDIS_URL"]), listen, retention, [watch], home)


def _worker(name: str, model: str, flags: Sequence[str], logs: Path, drain_seconds: float) -> Program:
    port = free_port()
    arguments = ["worker", f"--model={model}", f"--host={LOOPBACK}", f"--health-port={port}", *flags]
    return _tinsmith(name, arguments, logs, f"http://{LOOPBACK}:{port}", drain_seconds)


def _tinsmith(name: str, arguments: Sequence[str], logs: Path, url: str = "", drain_seconds: float = 0) -> Program:
    return Program(
        name,
        [sys.executable, "-P", "-m", "tinsmith", *arguments],
        logs / f"{name}.log",
        {"TINSMITH_ADMIN_KEY": ""},
        partial(is_ready, url) if url else None,
        stop_seconds=drain_seconds + 10,
    )


async def _watch(workers: Sequence[Program], programs: Sequence[Program], _: object) -> None:
    """Restarts programs that have ended.

    Raises if a worker exits with an error before it was ever ready, since a restart would not help. A worker that a
    signal killed is always restarted.
    """
    unproven = set(workers)
    while True:
        await asyncio.sleep(WATCH_SECONDS)
        for program in programs:
            if program in unproven and await asyncio.to_thread(program.is_ready):
                logger.info("%s is ready", program.name)
                unproven.remove(program)
            if not program.running:
                if program in unproven and program.process.returncode > 0:
                    raise program.failure("did not start")
                logger.warning("%s has ended (see %s); starting it again", program.name, program.log)
                await asyncio.to_thread(program.start)


def _stop_all(programs: Sequence[Program]) -> None:
    with ThreadPoolExecutor(len(programs)) as pool:
        list(pool.map(Program.stop, programs))
