"""The engine's settings, and the defaults that follow from the device."""

import os
import sys
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from .device_memory import measure

LEAST_SPARE_BYTES = 1 << 30
TIGHT_SPARE_BYTES = 8 << 30
LEAST_KV_TOKENS, MOST_KV_TOKENS = 2, 1 << 20
UNSTATED_CONTEXT = 8192


@dataclass(frozen=True)
class EngineConfig:
    """A setting left at None is chosen from the device."""

    device: str | None = None
    dtype: str | None = None
    pass_tokens: int | None = None
    """New tokens in one training or prefill pass. A longer datum gets a pass to itself, or runs in slices."""
    kv_cache_tokens: int | None = None
    """Without it, a GPU's cache grows and shrinks with the work."""
    max_sequences: int | None = None
    """Sequences that decode together."""
    activation_bytes: int | None = None
    """A training pass that would keep more than this recomputes some of its layers instead."""
    logit_rows: int | None = None
    """Rows of `[rows, vocab]` logits that exist at a time."""
    samples: bool = True
    """If False, the engine keeps only a minimal KV cache."""
    trains: bool = True
    """If False, a GPU's KV cache starts with all the memory that sampling passes leave."""
    local_ranks: int = 1
    """How many ranks share this host's memory."""
    revision: str | None = None
    """The revision of a hub model. None means its main branch."""
    quantize: str | None = None
    """With int8 or int4, `Engine.load` keeps the linear layers and experts in that many bits."""
    kernel_choices: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """By `device_name`, the `kernels.choices.made` of an earlier load, which this one repeats."""

    def device_name(self) -> str:
        return torch.cuda.get_device_name(device) if (device := self.pick_device()).type == "cuda" else device.type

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
    even_context: int = sys.maxsize
    """The context at which a token's attention takes as long as the rest of its share of a pass."""

    def row_weight(self, position: float) -> float:
        """How many of `pass_tokens` a token at this position counts as, so that no pass takes over twice as long."""
        return max(1, (1 + position / self.even_context) / 2)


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

    def tokens_within(self, room: int, budgets: Budgets) -> int:
        """The size of the largest cache whose keys and values fit in `room` bytes."""
        sizes, others = range(1, MOST_KV_TOKENS + 1), (budgets.pass_tokens, budgets.max_sequences)
        return max(LEAST_KV_TOKENS, bisect_right(sizes, room, key=lambda tokens: self.kv_bytes(tokens, *others)))

    def resized(self, budgets: Budgets, kv_tokens: int) -> Budgets:
        window_slots = self.window_slots(kv_tokens, budgets.pass_tokens, budgets.max_sequences)
        return replace(budgets, kv_cache_tokens=kv_tokens, window_slots=window_slots)


def choose_budgets(config: EngineConfig, weight_bytes: int, cache: CacheShape) -> Budgets:
    """A CPU's budgets. They follow total and not free memory: a restarted worker must split passes as before."""
    return budgets_within(usable_memory(config, weight_bytes), False, config, cache)


def budgets_within(spare: int, gpu: bool, config: EngineConfig, cache: CacheShape) -> Budgets:
    """`spare` is the memory that the weights leave."""
    room, (pass_tokens, logit_rows) = spare // (3 if gpu else 8), default_rows(gpu)
    if gpu and not config.trains:  # No activations are kept, and adapters have no optimizer states.
        room *= 2
    if gpu and spare < TIGHT_SPARE_BYTES:  # A large vocabulary's logits would take a quarter of it or more.
        logit_rows //= 4
    pass_tokens, sequences, states = config.pass_tokens or pass_tokens, config.max_sequences or (256 if gpu else 128), 0
    if cache.state_bytes:
        fitting = max(4, room // 2 // cache.state_bytes)
        sequences = config.max_sequences or min(sequences, fitting * 3 // 4)
        states = min(2 * sequences, max(fitting, sequences * 4 // 3)) + 1 if config.samples else 1
        room = max(room // 2, room - states * cache.state_bytes)
    budgets = Budgets(
        pass_tokens=pass_tokens,
        kv_cache_tokens=0,
        max_sequences=sequences,
        state_slots=states,
        activation_bytes=config.activation_bytes or (spare // 2 if gpu else min(spare // 6, 2 << 30)),
        logit_rows=config.logit_rows or logit_rows,
    )
    kv_tokens = config.kv_cache_tokens or cache.tokens_within(room, budgets)
    return cache.resized(budgets, kv_tokens if config.samples else LEAST_KV_TOKENS)


def context_length(text_config: Any) -> int:
    rope = getattr(text_config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Past this length, the longest sequence in a pass would change the RoPE scaling of all the others.
        return int(rope["original_max_position_embeddings"])
    stated = (getattr(text_config, name, None) for name in ("max_position_embeddings", "max_seq_len"))
    return int(next(filter(None, stated), UNSTATED_CONTEXT))


def default_rows(gpu: bool) -> tuple[int, int]:
    """The default tokens per pass, and the default rows of logits that exist at a time."""
    # CPU matmuls reach full speed at a few hundred rows, so a larger pass would only cost memory.
    return (8192, 1024) if gpu else (512, 96)


def free_device_memory(device: torch.device) -> int:
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def usable_memory(config: EngineConfig, weight_bytes: int) -> int:
    """The most that a rank's new tensors could take now."""
    if memory := measure(device := config.pick_device()):
        return memory.idle()
    return max(total_memory(device) // config.local_ranks - weight_bytes, LEAST_SPARE_BYTES)


def total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    try:
        return min(physical, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):  # No container, or one without a limit.
        return physical
