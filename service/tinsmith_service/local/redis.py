"""Redis on loopback. It keeps nothing on disk, so it always starts empty."""

from pathlib import Path

import redis

from .files import write_private
from .program import LOOPBACK, Program, free_port


class Redis(Program):
    def __init__(self, folder: Path, log: Path, password: str) -> None:
        port = free_port()
        self.url = f"redis://:{password}@{LOOPBACK}:{port}/0"
        self._folder, self._password = folder, password
        command = ["redis-server", "./redis.conf", "--bind", LOOPBACK, "--port", str(port)]
        super().__init__("Redis", command, log, ready=self._serves, cwd=folder)

    def prepare(self) -> None:
        self._folder.mkdir(mode=0o700, exist_ok=True)
        write_private(self._folder / "redis.conf", f'requirepass "{self._password}"\nsave ""\nappendonly no\n')

    def _serves(self) -> bool:
        try:
            with redis.Redis.from_url(self.url, socket_timeout=5) as client:
                return bool(client.ping())
        except redis.RedisError:
            return False
