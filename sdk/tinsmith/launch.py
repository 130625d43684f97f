"""Runs `tinsmith serve` as a child process, for the demo, the benchmarks and the tests."""

import json
import os
import secrets
import subprocess
import sys
import time
import urllib.request
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from .clients.service import ServiceClient
from .errors import TinsmithError
from .extras import require_extra
from .protocol.local import ADDRESS_FILE
from .systems import require_linux

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def is_ready(http_url: str) -> bool:
    try:
        with _DIRECT.open(f"{http_url}/readyz", timeout=10):
            return True
    except OSError:
        return False


class LocalService:
    """Takes free ports at its first start and keeps them, so that clients find it again after a restart."""

    def __init__(self, models: Sequence[str], home: Path, options: Sequence[str] = (), command: str = "serve") -> None:
        require_linux("the service")
        require_extra("server")
        self.home, self.log = home, home / "service.log"
        self.key = f"tml-{secrets.token_urlsafe(32)}"
        self.url, self.http_url = "grpc://127.0.0.1:0", "http://127.0.0.1:0"
        self._arguments = [command, *(f"--model={model}" for model in models), f"--home={home}", *options]

    def start(self) -> Self:
        """Returns once the service listens, which is before its models are loaded."""
        self.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        address = self.home / ADDRESS_FILE
        address.unlink(missing_ok=True)
        ports = [f"--grpc-port={self.url.rpartition(':')[2]}", f"--http-port={self.http_url.rpartition(':')[2]}"]
        self.log.touch(mode=0o600)
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "tinsmith", *self._arguments, *ports],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | {"TINSMITH_ADMIN_KEY": self.key},
            )
        while not address.exists():
            self._pause()
        urls = json.loads(address.read_bytes())
        self.url, self.http_url = urls["grpc"], urls["http"]
        return self

    def wait_until_ready(self) -> Self:
        while not is_ready(self.http_url):
            self._pause()
        return self

    def client(self) -> ServiceClient:
        return ServiceClient(base_url=self.url, api_key=self.key)

    def stop(self) -> None:
        self.process.terminate()
        self.process.wait()

    def __enter__(self) -> Self:
        try:
            return self.start().wait_until_ready()
        except BaseException:
            self.stop()
            raise

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _pause(self) -> None:
        if self.process.poll() is not None:
            lines = self.log.read_text(encoding="utf-8", errors="replace").splitlines()
            raise TinsmithError("the service did not start:\n" + "\n".join(lines[-12:]))
        time.sleep(0.05)
