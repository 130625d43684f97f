"""What the device can do, measured now, and the least that each workload asks of it."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from .workloads import RANK, Work


def clock(device: torch.device) -> float:
    """The time once the device has finished all that it was given."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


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

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.flops + other.flops, self.bytes + other.bytes)


def costs(work: Work, item_bytes: int) -> dict[str, Cost]:
    q, kv = work.heads * work.head_size, work.kv_heads * work.head_size
    widths = [q, q, kv, kv, *[work.intermediate] * 3]  # Each projection has the hidden size on its other side.
    body, head = work.layers * work.hidden * sum(widths), work.hidden * work.vocab
    lora = work.layers * RANK * sum(work.hidden + width for width in widths)
    weight_bytes = (body + head) * item_bytes + lora * 4

    def forward(tokens: int, pairs: int, logit_rows: int, cached: int = 0) -> Cost:
        flops = 2 * (body + lora) * tokens + 4 * work.layers * q * pairs + 2 * head * logit_rows
        return Cost(flops, weight_bytes + cached * 2 * work.layers * kv * item_bytes)

    def train(tokens: int, pairs: int, loss_rows: int) -> Cost:
        # Frozen weights need one product going back; adapters and attention need two.
        flops = (4 * body + 6 * lora) * tokens + 12 * work.layers * q * pairs + 4 * head * loss_rows
        return Cost(flops, 2 * weight_bytes)

    def decode(prompts: int, length: int, group: int) -> Cost:
        rows = prompts * group
        steps = [
            forward(rows, rows * (length + new), rows, prompts * length + rows * new)
            for new in range(1, work.reply_tokens)
        ]
        return sum(steps, Cost(0, 0))

    rows, samples = work.sft_batch(0), work.prompts * work.group_size
    lengths = [len(row.tokens) - 1 for row in rows]
    prompt_tokens, prompt_pairs = work.prompts * work.prompt_tokens, work.prompts * _pairs(work.prompt_tokens)
    reply_pairs = samples * (_pairs(work.prompt_tokens + work.reply_tokens - 1) - _pairs(work.prompt_tokens))
    fed = samples * (work.reply_tokens - 1)
    return {
        "sft": train(sum(lengths), sum(map(_pairs, lengths)), sum(len(r.tokens) - r.prompt_length for r in rows)),
        "rl-step": forward(prompt_tokens, prompt_pairs, work.prompts)
        + decode(work.prompts, work.prompt_tokens, work.group_size)
        + train(prompt_tokens + fed, prompt_pairs + reply_pairs, work.prompts + fed),
        "decode": decode(work.decode_rows, work.decode_prompt_tokens, 1),
    }


def _pairs(length: int) -> int:
    """Queries and the keys that they see, in one sequence."""
    return length * (length + 1) // 2
