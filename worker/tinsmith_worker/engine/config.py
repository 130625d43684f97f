"""The engine's settings, and the defaults that follow from the device."""

import os
from dataclasses import dataclass
from pathlib import Path

import torch

LEAST_SPARE_BYTES = 1 << 30


@dataclass(frozen=True)
class EngineConfig:
    """A setting left at None is chosen from the device."""

    device: str | None = None
    dtype: str | None = None
    pass_tokens: int | None = None
    """New tokens in one training or prefill pass. A longer datum gets a pass to itself."""
    kv_cache_tokens: int | None = None
    max_sequences: int | None = None
    """Sequences that decode together."""
    activation_bytes: int | None = None
    """A training pass that would keep more than this recomputes some of its layers instead."""
    logit_rows: int | None = None
    """Rows of `[rows, vocab]` logits that exist at a time."""
    samples: bool = True
    """If False, the engine keeps only a minimal KV cache, and the cache's size does not limit the context length."""
    local_ranks: int = 1
    """How many ranks share this host's memory."""
    revision: str | None = None
    """The revision of a hub model. None means its main branch."""
    quantize: str | None = None
    """Either int8 or int4, which keeps the linear layers and experts in that many bits."""

    def pick_device(self) -> torch.device:
        return torch.device(self.device or ("cuda" if torch.cuda.is_available() else "cpu"))

    def pick_dtype(self) -> torch.dtype:
        if self.dtype is not None:
            return {"float32": torch.float32, "bfloat16": torch.bfloat16}[self.dtype]
        # Most CPUs emulate bfloat16, several times slower than float32.
        native = self.pick_device().type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float32


@dataclass(frozen=True)
class Budgets:
    """The sizes that an engine runs with."""

    pass_tokens: int
    kv_cache_tokens: int
    max_sequences: int
    activation_bytes: int
    logit_rows: int


def choose_budgets(config: EngineConfig, weight_bytes: int, kv_token_bytes: int) -> Budgets:
    """Call this once the model is on its device. Adapters and their optimizer states get what is left."""
    device = config.pick_device()
    gpu = device.type == "cuda"
    # On a CPU, use total and not free memory: a restarted worker must split passes as its predecessor did.
    spare = free_device_memory(device) if gpu else usable_memory(config, weight_bytes)
    kv_bytes, (pass_tokens, logit_rows) = spare // (3 if gpu else 8), default_rows(gpu)
    kv_tokens = config.kv_cache_tokens or min(kv_bytes // kv_token_bytes, 1 << 20)
    return Budgets(
        pass_tokens=config.pass_tokens or pass_tokens,
        kv_cache_tokens=kv_tokens if config.samples else 2,
        max_sequences=config.max_sequences or (256 if gpu else 128),
        activation_bytes=config.activation_bytes or (spare // 3 if gpu else min(spare // 6, 2 << 30)),
        logit_rows=config.logit_rows or logit_rows,
    )


def default_rows(gpu: bool) -> tuple[int, int]:
    """The default tokens per pass, and the default rows of logits that exist at a time."""
    # CPU matmuls reach full speed at a few hundred rows, so a larger pass would only cost memory.
    return (8192, 1024) if gpu else (512, 96)


def free_device_memory(device: torch.device) -> int:
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def usable_memory(config: EngineConfig, weight_bytes: int) -> int:
    """The most that a rank's new tensors could take now."""
    if (device := config.pick_device()).type != "cuda":
        return max(total_memory(device) // config.local_ranks - weight_bytes, LEAST_SPARE_BYTES)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    try:
        return min(physical, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):  # No container, or one without a limit.
        return physical
