"""How a worker's process starts and ends."""

import asyncio
import gc
import logging
import os
import sys
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn


@contextmanager
def importing_torch(device: str | None) -> Iterator[None]:
    """Import torch and transformers with the worker's settings. Import the engine inside this block."""
    # Imports make many long-lived objects. Scanning them for garbage would slow the start, and later stall passes.
    gc.disable()
    # Limit how long OpenMP's threads spin after a pass, since the same cores must then deliver its results.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "30000")
    # The KV cache and activations trade memory. Fixed segments would each stay pinned by any small tensor in them.
    if "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    import torch

    # transformers imports Triton wherever it is installed, and that takes tens of megabytes.
    if device.startswith("cpu") if device else not torch.cuda.is_available():
        sys.modules.setdefault("triton", None)  # type: ignore[arg-type]
    # transformers also imports SciPy, for vision losses. scikit-learn needs SciPy, so both are blocked.
    for name in ("scipy", "sklearn"):
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    import transformers

    yield
    gc.freeze()
    gc.enable()
    transformers.logging.disable_progress_bar()


def run_and_exit(main: Callable[[], Coroutine[Any, Any, int]]) -> NoReturn:
    """Run `main`, then exit without joining any thread.

    The engine thread may be in the middle of a long pass, and that work is repeated from the journal.
    """

    async def run() -> None:
        try:
            code = await main()
        except BaseException:
            logging.exception("the worker failed")
            code = 1
        os._exit(code)

    asyncio.run(run())
    raise AssertionError("unreachable")
