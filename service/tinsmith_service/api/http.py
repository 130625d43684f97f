"""The HTTP port: health checks, metrics, and the front ends that speak HTTP."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from fastapi import APIRouter, FastAPI, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from tinsmith.errors import TinsmithError

from . import anthropic, downloads, openai, rest, tinker
from .failures import unrouted
from .gate import Gate
from .rpcs import UNCOUNTED
from .tls import Tls
from .web import Context, KeyedRoute, takes

KEEP_ALIVE_SECONDS = 120
"""Longer than clients and proxies keep an idle connection, so the server never closes one just as it is reused."""


router = APIRouter(route_class=KeyedRoute)


@router.get("/metrics", tags=["Health"], response_class=Response)
@takes(UNCOUNTED)
async def metrics(context: Context) -> Response:
    """For Prometheus, with an operator's key."""
    vitals = await context.core.vitals.read(context.caller)
    return Response(context.gate.meters.exposition(vitals), media_type=CONTENT_TYPE_LATEST)


def create_app(gate: Gate) -> FastAPI:
    app = FastAPI(title="Tinsmith", openapi_url=None, redirect_slashes=False)
    app.state.gate = gate
    app.add_exception_handler(HTTPException, unrouted)
    for front_end in (tinker, openai, anthropic, downloads, rest):
        front_end.install(app)
    app.include_router(router)

    @app.get("/healthz", tags=["Health"], openapi_extra={"security": [{}]})
    async def healthz() -> JSONResponse:
        """The service is alive."""
        return JSONResponse({"status": "alive"})

    @app.get("/readyz", tags=["Health"], openapi_extra={"security": [{}]})
    async def readyz() -> JSONResponse:
        """200 once every model has a worker; until then 503, with what each waits for."""
        if obstacles := gate.core.models.obstacles():
            return JSONResponse({"status": "waiting", "waiting_for": obstacles}, status_code=503)
        return JSONResponse({"status": "ready"})

    return app


class HttpServer(uvicorn.Server):
    def __init__(self, app: FastAPI, host: str, port: int, tls: Tls | None) -> None:
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=2,
            ssl_certfile=tls.cert if tls else None,
            ssl_keyfile=tls.key if tls else None,
        )
        super().__init__(config)
        try:
            self.socket = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        except OSError as error:
            raise TinsmithError(f"cannot listen on {host}:{port} (--host, --http-port): {error.strerror}") from None
        # Accepted connections inherit this. Without it, each body would wait 40 ms for the ACK of its headers.
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.port: int = self.socket.getsockname()[1]

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Disables uvicorn's signal handlers. The process has other parts to stop, so it handles signals itself."""
        yield
