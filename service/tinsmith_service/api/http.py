"""The HTTP front end."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from fastapi import FastAPI
from fastapi.responses import JSONResponse

from tinsmith.errors import TinsmithError

from ..core import Core
from .tls import Tls


def create_app(core: Core) -> FastAPI:
    # FastAPI's own docs pages load their scripts from a CDN.
    app = FastAPI(title="Tinsmith", docs_url=None, redoc_url=None)

    @app.get("/healthz")
    async def healthz() -> JSONResponse:
        """The service is alive."""
        return JSONResponse({"status": "alive"})

    @app.get("/readyz")
    async def readyz() -> JSONResponse:
        """200 once every model can take work; until then 503, with what each waits for."""
        if obstacles := core.models.obstacles():
            return JSONResponse({"status": "waiting", "waiting_for": obstacles}, status_code=503)
        return JSONResponse({"status": "ready"})

    return app


class HttpServer(uvicorn.Server):
    def __init__(self, core: Core, host: str, port: int, tls: Tls | None) -> None:
        config = uvicorn.Config(
            create_app(core),
            log_config=None,
            access_log=False,
            timeout_graceful_shutdown=2,
            ssl_certfile=tls.cert if tls else None,
            ssl_keyfile=tls.key if tls else None,
        )
        super().__init__(config)
        try:
            self.socket = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        except OSError as error:
            raise TinsmithError(f"cannot listen on {host}:{port} (--host, --http-port): {error.strerror}") from None
        self.port: int = self.socket.getsockname()[1]

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The process has other parts to stop, so it handles signals itself."""
        yield
