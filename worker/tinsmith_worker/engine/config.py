"""The engine's settings, and the defaults that follow from the device."""

import os
from bisect import bisect_right
from dataclasses import dataclass
from pathlib import Path

import torch

LEAST_SPARE_BYTES = 1 << 30
TIGHT_SPARE_BYTES = 8 << 30
MOST_KV_TOKENS = 1 << 20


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
    """With int8 or int4, `Engine.load` keeps the linear layers and experts in that many bits."""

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
    window_slots: int = 0
    """Tokens whose keys and values the sliding layers keep."""
    state_slots: int = 0
    """Recurrent states: one for each running sequence, and the rest for cached prefixes."""


@dataclass(frozen=True)
class CacheShape:
    """What a model's layers keep while they sample."""

    token_bytes: int
    """For each token, in the layers that attend to the whole context."""
    window: int = 0
    window_token_bytes: int = 0
    """For each token of the window, in the sliding layers."""
    state_bytes: int = 0
    """For each sequence, in the recurrent layers."""

    def window_slots(self, kv_tokens: int, pass_tokens: int, max_sequences: int) -> int:
        """A quarter of the cache, but at least eight windows, and at most two for each sequence."""
        least, most = (count * self.window + pass_tokens for count in (8, 2 * max_sequences))
        return min(kv_tokens, most, max(least, kv_tokens // 4)) if self.window else 0

    def kv_bytes(self, kv_tokens: int, pass_tokens: int, max_sequences: int) -> int:
        window_slots = self.window_slots(kv_tokens, pass_tokens, max_sequences)
        return kv_tokens * self.token_bytes + window_slots * self.window_token_bytes


def choose_budgets(config: EngineConfig, weight_bytes: int, cache: CacheShape) -> Budgets:
    """Call this once the model is on its device. Adapters and their optimizer states get what is left."""
    device = config.pick_device()
    gpu = device.type == "cuda"
    # On a CPU, use total and not free memory: a restarted worker must split passes as its predecessor did.
    spare = free_device_memory(device) if gpu else usable_memory(config, weight_bytes)
    return budgets_within(spare, gpu, config, cache)


def budgets_within(spare: int, gpu: bool, config: EngineConfig, cache: CacheShape) -> Budgets:
    """`spare` is the memory that the weights leave."""
    room, (pass_tokens, logit_rows) = spare // (3 if gpu else 8), default_rows(gpu)
    if gpu and spare < TIGHT_SPARE_BYTES:  # A large vocabulary's logits would take a quarter of it or more.
        logit_rows //= 4
    pass_tokens, sequences, states = config.pass_tokens or pass_tokens, config.max_sequences or (256 if gpu else 128), 0
    if cache.state_bytes:
        fitting = max(4, room // 2 // cache.state_bytes)
        sequences = config.max_sequences or min(sequences, fitting * 3 // 4)
        states = min(2 * sequences, max(fitting, sequences * 4 // 3)) + 1 if config.samples else 1
        room = max(room // 2, room - states * cache.state_bytes)
    kv_tokens = config.kv_cache_tokens or bisect_right(
        range(1, MOST_KV_TOKENS + 1), room, key=lambda tokens: cache.kv_bytes(tokens, pass_tokens, sequences)
    )
    kv_tokens = kv_tokens if config.samples else 2
    return Budgets(
        pass_tokens=pass_tokens,
        kv_cache_tokens=kv_tokens,
        max_sequences=sequences,
        window_slots=cache.window_slots(kv_tokens, pass_tokens, sequences),
        state_slots=states,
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
