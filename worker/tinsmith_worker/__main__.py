"""The worker process of the embedded service: `python -m tinsmith_worker SETTINGS_JSON`."""

import asyncio
import json
import logging
import os
import socket
import sys
from pathlib import Path
from typing import Any

import transformers

from tinsmith_store.messages import Pipe
from tinsmith_store.store import Store

from .engine import EngineConfig
from .settings import WorkerSettings
from .worker import Worker


async def main(pipe: int, home: str, model: str, worker: dict[str, Any], engine: dict[str, Any]) -> None:
    connection = await Pipe.over(socket.socket(fileno=pipe))
    await Worker(Store.in_folder(Path(home)), connection, model, WorkerSettings(**worker)).run(EngineConfig(**engine))


if __name__ == "__main__":
    logging.basicConfig(format="%(asctime)s %(levelname)s worker: %(message)s")
    logging.getLogger("tinsmith_worker").setLevel(logging.INFO)
    transformers.logging.disable_progress_bar()
    try:
        asyncio.run(main(**json.loads(sys.argv[1])))
    except BaseException:
        logging.exception("the worker failed")
        os._exit(1)
    # The engine thread may be deep in a pass, whose work the journal will repeat.
    os._exit(0)
