"""The worker process of the embedded service: `python -m tinsmith_worker SETTINGS_JSON`."""

import asyncio
import gc
import json
import logging
import os
import socket
import sys
from pathlib import Path
from typing import Any

from .allocator import restart_with_tunables
from .settings import WorkerSettings


def main(pipe: int, home: str, model: str, worker: dict[str, Any], engine: dict[str, Any]) -> None:
    # Imports make a million objects that live for good. Collecting among them slows the start, and later stalls passes.
    gc.disable()
    # After a pass OpenMP's threads spin for milliseconds, on the cores that must now deliver its results.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "30000")
    _skip_triton_on_a_cpu(engine["device"])
    import transformers

    from tinsmith_store.messages import Pipe
    from tinsmith_store.store import Store

    from .engine import EngineConfig
    from .worker import Worker

    gc.freeze()
    gc.enable()
    transformers.logging.disable_progress_bar()

    async def serve() -> None:
        connection = await Pipe.over(socket.socket(fileno=pipe))
        await Worker(Store.in_folder(Path(home)), connection, model, WorkerSettings(**worker)).run(
            EngineConfig(**engine)
        )

    asyncio.run(serve())


def _skip_triton_on_a_cpu(device: str | None) -> None:
    """transformers imports Triton wherever it is installed, and that takes tens of megabytes."""
    import torch

    if device.startswith("cpu") if device else not torch.cuda.is_available():
        sys.modules.setdefault("triton", None)  # type: ignore[arg-type]


if __name__ == "__main__":
    restart_with_tunables()
    logging.basicConfig(format="%(asctime)s %(levelname)s worker: %(message)s")
    logging.getLogger("tinsmith_worker").setLevel(logging.INFO)
    try:
        main(**json.loads(sys.argv[1]))
    except BaseException:
        logging.exception("the worker failed")
        os._exit(1)
    # The engine thread may be deep in a pass, whose work the journal will repeat.
    os._exit(0)
