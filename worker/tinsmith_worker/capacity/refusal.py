"""A worker's check, before it loads anything, that the model can fit."""

import torch

from ..engine.config import EngineConfig, free_device_memory, total_memory
from ..engine.errors import EngineError
from ..engine.loading import outline_model
from .devices import GIB
from .estimate import RANKS, Hardware, Work, estimate, until_it_fits
from .footprint import Footprint


def require_fit(name: str, config: EngineConfig, ranks: int, local_ranks: int) -> None:
    """Only what cannot work at all is refused: passes and adapters adapt to the memory that is left."""
    outline, device = outline_model(name), config.pick_device()
    hardware = _hardware(device, config.pick_dtype(), local_ranks)
    # A CPU's cache takes memory only as it fills.
    work = Work(kv_cache_tokens=(config.kv_cache_tokens or 0) * hardware.gpu)
    if (needed := estimate(Footprint.of(outline, ranks), hardware, work).least) <= hardware.memory_bytes:
        return
    enough = (each.ranks for each in until_it_fits(outline, hardware, work) if each.least <= hardware.memory_bytes)
    advice = f"it would load on {fewest} such ranks" if (fewest := next(enough, 0)) else f"{RANKS[-1]} would not do"
    raise EngineError(
        f"it needs {needed / GIB:.1f} GiB on each of {ranks} rank{'s' * (ranks > 1)}, and {device} has "
        f"{hardware.memory_bytes / GIB:.1f} GiB for one; {advice}. `tinsmith plan` also counts your runs"
    )


def _hardware(device: torch.device, dtype: torch.dtype, local_ranks: int) -> Hardware:
    gpu = device.type == "cuda"
    return Hardware(gpu, dtype.itemsize, free_device_memory(device) if gpu else total_memory(device) // local_ranks)
