"""The worker process of the embedded service: `python -m tinsmith_worker SETTINGS_JSON`."""

import asyncio
import json
import math
import socket
import sys
from functools import partial
from pathlib import Path
from typing import Any

from tinsmith_store.messaging import messages
from tinsmith_store.messaging.frames import Pipe
from tinsmith_store.process.log_lines import start_logging
from tinsmith_store.process.settings import EngineSettings, WorkerSettings

from .host.allocator import restart_with_tunables
from .host.process import importing_torch, run_and_exit
from .ranks.place import take_place

DRAIN_SECONDS = 15


class PipeLink:
    unwanted_seconds = math.inf

    def __init__(self, pipe: Pipe) -> None:
        self.send, self.drain = pipe.send, pipe.drain
        self.inbox: asyncio.Queue[messages.Message] = asyncio.Queue()
        self.closed = asyncio.Event()
        """Set when the service has stopped or died."""
        self._listener = asyncio.create_task(self._listen(pipe))

    def ring(self, run_id: str, worker_id: str) -> None:
        """Does nothing, since embedded mode has no other worker for this model to wake."""

    async def _listen(self, pipe: Pipe) -> None:
        while message := await pipe.receive():
            self.inbox.put_nowait(message)
        self.unwanted_seconds = 0
        self.closed.set()


def main(
    pipe: int, home: str, model: str, worker: dict[str, Any], engine: dict[str, Any], neighbours: dict[str, Any]
) -> None:
    place = take_place(model, settings := EngineSettings(**engine), samples=True, under_torchrun=False)
    with importing_torch(settings.device):
        from tinsmith_store.store import Store
        from tinsmith_store.workers.roster import Offer

        from .base_model import LoadError, load_and_publish
        from .ranks.team import Team
        from .recovery.membership import Membership
        from .worker import Worker

    async def serve() -> int:
        link, store = PipeLink(await Pipe.over(socket.socket(fileno=pipe))), Store.in_folder(Path(home))
        membership, team = Membership(store.db, Offer(model, ranks=place.ranks), None), Team(place, settings)
        beside = {name: EngineSettings(**given) for name, given in neighbours.items()}
        try:
            await Worker(store, link, membership, WorkerSettings(**worker)).run(
                partial(load_and_publish, team, beside=beside), link.closed, DRAIN_SECONDS
            )
        except LoadError as error:
            link.send(messages.LoadFailed(error.message))
        team.part()
        return 0

    run_and_exit(serve)


if __name__ == "__main__":
    restart_with_tunables()
    start_logging("worker")
    main(**json.loads(sys.argv[1]))
