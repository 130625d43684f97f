"""Measures the device's peak FLOP/s and bandwidth, and computes the least FLOPs and bytes each workload needs."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass

import torch

from ..flops import Flops
from ..work import Groups
from .workloads import RANK, Row, Work, clock


@dataclass(frozen=True)
class Rates:
    flops_per_second: float
    bytes_per_second: float


def measure_rates(work: Work, device: torch.device, dtype: torch.dtype) -> Rates:
    def seconds(operation: Callable[[], object]) -> float:
        rounds = []
        for _ in range(7):
            started = clock(device)
            for _ in range(20):
                operation()
            rounds.append((clock(device) - started) / 20)
        return statistics.median(rounds)

    side = work.matrix_side
    left, right = torch.randn(2, side, side, device=device, dtype=dtype)
    source, target = torch.randn(2, 8 * side * side, device=device)  # Far larger than a GPU's cache.
    bandwidth = max(source.nbytes / seconds(source.sum), 2 * source.nbytes / seconds(lambda: target.copy_(source)))
    return Rates(2 * side**3 / seconds(lambda: left @ right.T), bandwidth)


@dataclass(frozen=True)
class Cost:
    """Useful work only: no padding, no recomputation, and a shared prompt once."""

    flops: float
    bytes: float


def costs(work: Work, item_bytes: int) -> dict[str, Cost]:
    """Each forward pass reads all weights once, and so does each backward pass."""
    flops = Flops.of(config := work.model.config(), RANK)
    weights = (flops.base_weights + flops.head_weights) * item_bytes + flops.lora_weights * 4
    kv_per_token = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * item_bytes

    def decoding_bytes(prompts: int, length: int, group: int) -> int:
        return sum(weights + prompts * (length + group * new) * kv_per_token for new in range(1, work.reply_tokens))

    def sft(rows: list[Row]) -> Cost:
        return Cost(sum(flops.training(0, len(tokens) - 1, len(tokens) - start) for tokens, start in rows), 2 * weights)

    groups = Groups(work.prompts, work.prompt_tokens, work.group_size, work.reply_tokens)
    start, passes = work.decode_prompt_tokens, work.reply_tokens - 1
    return {
        "sft": sft(work.sft_batch(0)),
        "sft-long": sft(work.long_batch(0)),
        "rl-step": Cost(
            flops.rl_step(groups), 3 * weights + decoding_bytes(work.prompts, work.prompt_tokens, work.group_size)
        ),
        "decode": Cost(
            work.decode_rows * flops.forward(start, start + passes, passes), decoding_bytes(work.decode_rows, start, 1)
        ),
    }
