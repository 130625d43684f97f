"""A worker's /healthz and /readyz."""

import socket
import threading
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from tinsmith.errors import TinsmithError


def serve_probes(host: str, port: int, is_ready: Callable[[], bool]) -> None:
    """On a thread, so that they answer while torch is imported."""

    class Handler(BaseHTTPRequestHandler):
        timeout = 5

        def do_GET(self) -> None:
            readiness = HTTPStatus.OK if is_ready() else HTTPStatus.SERVICE_UNAVAILABLE
            self.send_response({"/healthz": HTTPStatus.OK, "/readyz": readiness}.get(self.path, HTTPStatus.NOT_FOUND))
            self.end_headers()

        def log_message(self, *_: Any) -> None:
            """Probes would fill the log."""

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

    try:
        server = Server((host, port), Handler)
    except OSError as error:
        raise TinsmithError(f"cannot listen on {host}:{port} (--host, --health-port): {error.strerror}") from None
    threading.Thread(target=server.serve_forever, name="probes", daemon=True).start()
