"""A worker's check, before it loads anything, that the model can fit."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import torch

from ..engine.config import EngineConfig, default_rows, free_device_memory, total_memory
from ..engine.device_memory import GPU_RUNTIME
from ..engine.errors import EngineError
from ..engine.model.loading import outline_model
from .devices import GIB
from .estimate import RANKS, Hardware, Work, estimate, needs_shards, until_it_fits
from .footprint import Footprint
from .layout import RankLayout
from .neighbours import Neighbour, reserved_bytes

logger = logging.getLogger(__name__)


def require_fit(
    name: str,
    config: EngineConfig,
    layout: RankLayout,
    neighbours: Sequence[Neighbour] = (),
    may_shard: bool = False,
) -> RankLayout:
    """Raise only if the model cannot run at all, since passes and adapters adjust to the memory that is left.

    Returns the layout. With `may_shard`, its base is sharded unless a replica has room for one run and its passes.
    """
    try:
        model = Footprint.of(outline := outline_model(name, config.revision), layout.tensor)
        model.cache(1)  # It can fail on unusual model code too, and `estimate` would call it outside this block.
    except EngineError:
        raise
    except Exception as error:  # An unusual config may still load, and the loader reports a bad one itself.
        logger.info("cannot estimate the memory of %s (%s)", name, type(error).__name__)
        return layout
    gpu = (device := config.pick_device()).type == "cuda"
    room = free_device_memory(device) if gpu else total_memory(device) // config.local_ranks
    # Only rank 0 is told of the neighbours, so it answers for the GPUs of all ranks.
    devices = (
        [torch.device("cuda", (device.index or 0) + rank) for rank in range(config.local_ranks)] if gpu else [device]
    )
    if reserved := max(reserved_bytes(each, neighbours) for each in devices):
        left = max(0, total_memory(device) - reserved - GPU_RUNTIME * gpu)
        room = min(room, left if gpu else left // config.local_ranks)
    hardware = Hardware(gpu, config.pick_dtype().itemsize, room, started=True)
    # On a CPU the KV cache takes memory only as it fills, so it is not counted.
    work = Work(kv_cache_tokens=(config.kv_cache_tokens or 0) * (gpu and config.samples), quantize=config.quantize)
    if may_shard:
        role = "train" if not config.samples else "both" if config.trains else "sample"
        one_run = replace(work, runs=1, context=config.pass_tokens or default_rows(gpu)[0], role=role)
        layout = replace(layout, sharded=needs_shards(model, hardware, one_run, layout.data))

    def least(work: Work) -> int:
        return estimate(model, hardware, work, layout.data, layout.sharded).least

    if least(work) <= room:
        return layout
    more = until_it_fits(outline, hardware, work, replace(layout, sharded=True))
    fewest = next((each.ranks for each in more if each.least <= room), None)
    advice = f"it would load on {fewest} ranks with that much each" if fewest else f"{RANKS[-1]} would not do"
    if layout.data > 1 and not layout.sharded:
        advice = f"with --base-weights sharded {advice}"
    if config.quantize != "int4" and least(replace(work, quantize="int4")) <= room:
        advice += ", and it would load here with --quantize int4"
    beside = f" beside the {reserved / GIB:.1f} GiB that its other models need" if reserved else ""
    ranks = f"{layout.ranks} rank{'s' * (layout.ranks > 1)}" + f" ({layout})" * (layout.data > 1)
    raise EngineError(
        f"it needs {least(work) / GIB:.1f} GiB on each of {ranks}, and {device} has "
        f"{room / GIB:.1f} GiB for one{beside}; {advice}. `tinsmith plan` also counts your runs"
    )
