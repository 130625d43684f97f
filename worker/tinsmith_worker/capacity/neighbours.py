"""The memory that a device's other workers need. An idle worker holds less, so free memory alone would mislead."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from tinsmith_store.process.settings import EngineSettings

from ..engine.config import EngineConfig, default_rows, total_memory
from ..engine.model.loading import outline_model
from .estimate import Hardware, Work, estimate, needs_shards
from .footprint import Footprint
from .layout import RankLayout

logger = logging.getLogger(__name__)


class Neighbour(NamedTuple):
    """Another worker of the embedded service."""

    model: str
    settings: EngineSettings
    revision: str | None = None


def reserved_bytes(device: torch.device, neighbours: Sequence[Neighbour]) -> int:
    return sum(ranks * _least_bytes(each, device) for each in neighbours if (ranks := _ranks_on(device, each.settings)))


def _ranks_on(device: torch.device, settings: EngineSettings) -> int:
    first, ranks = EngineConfig(settings.device).pick_device(), settings.ranks or 1
    if first.type != device.type:
        return 0
    return int(0 <= (device.index or 0) - (first.index or 0) < ranks) if device.type == "cuda" else ranks


def _least_bytes(neighbour: Neighbour, device: torch.device) -> int:
    """Its weights, the KV cache that its samples count on, and one training pass."""
    given, gpu = neighbour.settings, device.type == "cuda"
    hardware = Hardware(gpu, EngineConfig(given.device, given.dtype).pick_dtype().itemsize, total_memory(device))
    work = Work(
        runs=1,
        context=given.pass_tokens or default_rows(gpu)[0],
        kv_cache_tokens=given.kv_cache_tokens or int(gpu),
        quantize=given.quantize,
        fixed_cache=given.kv_cache_tokens is not None,
    )
    activations = (given.activation_mib or 0) << 20
    try:
        layout = RankLayout.asked(given, given.ranks or 1)
        model = Footprint.of(outline_model(neighbour.model, neighbour.revision), layout.tensor)
        room = hardware.memory_bytes // (1 if gpu else layout.ranks)
        sharded = (
            layout.sharded
            if given.base_weights
            else needs_shards(model, replace(hardware, memory_bytes=room), work, layout.data)
        )
        found = estimate(model, hardware, work, layout.data, sharded)
    except Exception as error:  # Its files may be gone by now, which must not keep another model from loading.
        logger.warning("cannot estimate the memory of %s (%s)", neighbour.model, type(error).__name__)
        return activations
    return found.least + max(0, activations - found.least_activations)
