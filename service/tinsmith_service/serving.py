"""Runs the gRPC and HTTP servers and the background jobs until a signal arrives, in embedded or cluster mode."""

import asyncio
import gc
import logging
import resource
import signal
import sys
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from tinsmith_store.process.settings import ListenSettings

from . import dashboard
from .api.gate import Gate
from .api.grpc import GrpcServer
from .api.http import HttpServer, create_app
from .api.tls import Tls
from .core import Core
from .home import KEY_FILE, advertised

logger = logging.getLogger(__name__)

BLOB_THREADS = 24
SWITCH_SECONDS = 0.0005
"""While a thread checks a large request, the event loop waits this long for the GIL after each system call."""

OnChange = Callable[[], Awaitable[None]]
Job = Callable[[OnChange], Coroutine[Any, Any, None]]
"""Runs until cancelled, and calls its argument when the models that can take work may have changed."""


async def serve(core: Core, listen: ListenSettings, jobs: Sequence[Job], home: Path | None = None) -> None:
    gc.freeze()  # Or each full garbage collection would stall calls while it scans all imported objects.
    sys.setswitchinterval(SWITCH_SECONDS)
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]  # Each long poll over HTTP holds a connection.
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    loop.set_default_executor(ThreadPoolExecutor(BLOB_THREADS, "blobs"))
    for signum in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(signum, stop.set)
    tls = Tls(listen.tls_cert, listen.tls_key) if listen.tls_cert and listen.tls_key else None
    host, secure = f"[{listen.host}]" if ":" in listen.host else listen.host, "s" if tls else ""
    gate = Gate(core)
    dashboard.install(app := create_app(gate))
    http = HttpServer(app, listen.host, listen.http_port, tls)
    grpc = GrpcServer(gate, f"{host}:{listen.grpc_port}", tls)
    core.episodes.address.http_port = http.port
    core.episodes.address.base_url = f"{listen.public_url.rstrip('/')}/v1" if listen.public_url else ""
    await grpc.start()
    serving = asyncio.create_task(http.serve([http.socket]))
    tasks = [asyncio.create_task(job(grpc.report_readiness)) for job in jobs]
    tasks.append(asyncio.create_task(_until(stop)))

    grpc_url, http_url = f"grpc{secure}://{host}:{grpc.port}", f"http{secure}://{host}:{http.port}"
    logger.info("listening on %s and %s%s", grpc_url, http_url, f", with data in {home}" if home else "")
    key = f"the key in {home / KEY_FILE}" if home and (home / KEY_FILE).exists() else "a key"
    everywhere = listen.host in ("0.0.0.0", "::")  # Those are no addresses that a browser can open.
    logger.info(
        "the dashboard is at %s; sign in with %s", http_url.replace(host, "localhost") if everywhere else http_url, key
    )
    try:
        with advertised(home, grpc_url, http_url, grpc.port) if home else nullcontext():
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
