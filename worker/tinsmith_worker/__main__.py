"""The worker process of the embedded service: `python -m tinsmith_worker SETTINGS_JSON`."""

import asyncio
import json
import math
import socket
import sys
from pathlib import Path
from typing import Any

from tinsmith_store import messages
from tinsmith_store.log_lines import start_logging
from tinsmith_store.settings import EngineSettings, WorkerSettings

from .allocator import restart_with_tunables
from .process import importing_torch, run_and_exit

DRAIN_SECONDS = 15


class PipeLink:
    unwanted_seconds = math.inf

    def __init__(self, pipe: messages.Pipe) -> None:
        self.send = pipe.send
        self.inbox: asyncio.Queue[messages.Message] = asyncio.Queue()
        self.closed = asyncio.Event()
        """The service has stopped or died."""
        self._listener = asyncio.create_task(self._listen(pipe))

    def ring(self, run_id: str, worker_id: str) -> None:
        """There is no other worker to tell."""

    async def _listen(self, pipe: messages.Pipe) -> None:
        while message := await pipe.receive():
            self.inbox.put_nowait(message)
        self.unwanted_seconds = 0
        self.closed.set()


def main(pipe: int, home: str, model: str, worker: dict[str, Any], engine: dict[str, Any]) -> None:
    with importing_torch(engine["device"]):
        from tinsmith_store.roster import Offer
        from tinsmith_store.store import Store

        from .base_model import LoadError
        from .membership import Membership
        from .worker import Worker

    async def serve() -> int:
        link, store = PipeLink(await messages.Pipe.over(socket.socket(fileno=pipe))), Store.in_folder(Path(home))
        try:
            await Worker(store, link, Membership(store.db, Offer(model), None), WorkerSettings(**worker)).run(
                EngineSettings(**engine), link.closed, DRAIN_SECONDS
            )
        except LoadError as error:
            link.send(messages.LoadFailed(error.message))
        return 0

    run_and_exit(serve)


if __name__ == "__main__":
    restart_with_tunables()
    start_logging("worker")
    main(**json.loads(sys.argv[1]))
