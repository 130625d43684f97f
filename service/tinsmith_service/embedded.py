"""Puts the embedded service together, and runs it until a signal."""

import asyncio
import gc
import logging
import signal

from sqlalchemy.exc import DatabaseError

from tinsmith.errors import TinsmithError
from tinsmith_store.store import Store

from . import home
from .api.grpc import GrpcServer
from .api.http import HttpServer
from .core import Core, Retention, Wakeups
from .settings import Settings
from .supervisor import EmbeddedWorkers

logger = logging.getLogger(__name__)

HOUSEKEEPING_SECONDS = 60


def run(settings: Settings) -> None:
    with home.locked(settings.home):
        store = Store.in_folder(settings.home)
        try:
            store.db.upgrade()
        except DatabaseError as error:
            raise TinsmithError(f"cannot open the database in {settings.home}: {error.orig}") from None
        gc.freeze()  # Or each full collection would stall calls to look through all that was imported.
        asyncio.run(_serve(settings, store))


async def _serve(settings: Settings, store: Store) -> None:
    wakeups = Wakeups()
    workers = EmbeddedWorkers(settings, wakeups)
    core = Core(store, workers, wakeups, Retention(settings.sampler_idle_seconds))
    home.ensure_admin_key(settings.home, core.tenants)

    stop = asyncio.Event()
    for signum in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(signum, stop.set)
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    http = HttpServer(core, settings.host, settings.http_port)
    grpc = GrpcServer(core, f"{host}:{settings.grpc_port}")
    await grpc.start()
    serving = asyncio.create_task(http.serve([http.socket]))
    tasks = [asyncio.create_task(worker.supervise(grpc.report_readiness)) for worker in workers.processes.values()]
    tasks.append(asyncio.create_task(_keep_house(core, min(HOUSEKEEPING_SECONDS, settings.sampler_idle_seconds / 2))))
    tasks.append(asyncio.create_task(_until(stop)))

    grpc_url, http_url = f"grpc://{host}:{grpc.port}", f"http://{host}:{http.port}"
    logger.info("listening on %s and %s, with data in %s", grpc_url, http_url, settings.home)
    try:
        with home.advertised(settings.home, grpc_url, http_url, grpc.port):
            done, _ = await asyncio.wait([serving, *tasks], return_when=asyncio.FIRST_COMPLETED)
    finally:
        http.should_exit = True
        await grpc.stop()
        for task in tasks:
            task.cancel()
        await asyncio.gather(serving, *tasks, return_exceptions=True)
    for task in done:
        task.result()


async def _until(event: asyncio.Event) -> None:
    await event.wait()
    logger.info("stopping")


async def _keep_house(core: Core, interval: float) -> None:
    while True:
        await asyncio.sleep(interval)
        try:
            await core.housekeeping.sweep()
        except Exception:
            logger.exception("housekeeping failed, and will try again")
