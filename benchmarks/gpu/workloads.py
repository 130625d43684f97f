"""The workloads, as both sides run them."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from .models import Model
from .report import Report

RANK, ALPHA, LEARNING_RATE = 16, 32, 1e-5
LOSS_TOLERANCE = 0.02


class Row(NamedTuple):
    """The loss falls on `tokens[prompt_length:]`."""

    tokens: np.ndarray
    prompt_length: int


@dataclass(frozen=True)
class Work:
    """Where the CPU benchmark has the same workload, the default is its size."""

    model: Model
    prompts: int = 4
    prompt_tokens: int = 192
    group_size: int = 8
    reply_tokens: int = 32
    sft_rows: int = 32
    sft_prompt_range: tuple[int, int] = (30, 100)
    sft_reply_range: tuple[int, int] = (50, 200)
    long_rows: int = 2
    long_tokens: int = 4096
    decode_rows: int = 32
    decode_prompt_tokens: int = 32
    warm_ups: int = 2
    repeats: int = 5
    matrix_side: int = 8192

    @classmethod
    def on(cls, model: Model, toy: bool) -> "Work":
        return cls(model.toy(), **TOY) if toy else cls(model)

    @property
    def vocab(self) -> int:
        return int(self.model.settings["vocab_size"])

    def tokens(self, workload: str) -> int:
        """The tokens of one step: those that are drawn, or else those that are trained on."""
        return {
            "rl-step": self.prompts * self.group_size * self.reply_tokens,
            "sft": sum(len(row.tokens) - 1 for row in self.sft_batch(0)),
            "sft-long": self.long_rows * self.long_tokens,
            "decode": self.decode_rows * (self.reply_tokens - 1),
        }[workload]

    def rl_prompts(self, step: int) -> np.ndarray:
        """Tokens are new at every step, so no cache can help either side."""
        return np.random.default_rng([0, step]).integers(self.vocab, size=(self.prompts, self.prompt_tokens))

    def decode_prompts(self, step: int) -> np.ndarray:
        return np.random.default_rng([1, step]).integers(self.vocab, size=(self.decode_rows, self.decode_prompt_tokens))

    def sft_batch(self, step: int) -> list[Row]:
        """Rows of uneven length. Every step has the same lengths, with new tokens."""
        lengths, tokens = np.random.default_rng(2), np.random.default_rng([3, step])
        prompts, replies = (
            lengths.integers(*own, self.sft_rows) for own in (self.sft_prompt_range, self.sft_reply_range)
        )
        return [Row(tokens.integers(self.vocab, size=p + r), int(p)) for p, r in zip(prompts, replies, strict=True)]

    def long_batch(self, step: int) -> list[Row]:
        rows = np.random.default_rng([4, step]).integers(self.vocab, size=(self.long_rows, self.long_tokens + 1))
        return [Row(tokens, 1) for tokens in rows]

    def require_replies(self, lengths: Sequence[int], count: int) -> None:
        """A side that did less work must not be reported as faster."""
        if list(lengths) != [self.reply_tokens] * count:
            raise RuntimeError(f"expected {count} replies of {self.reply_tokens} tokens, and got lengths {lengths}")


TOY: dict[str, Any] = {
    "prompts": 2,
    "prompt_tokens": 8,
    "group_size": 3,
    "reply_tokens": 4,
    "sft_rows": 4,
    "sft_prompt_range": (2, 6),
    "sft_reply_range": (3, 9),
    "long_rows": 2,
    "long_tokens": 20,
    "decode_rows": 3,
    "decode_prompt_tokens": 4,
    "warm_ups": 1,
    "repeats": 2,
    "matrix_side": 128,
}


class Side(Protocol):
    """Ours or the baseline."""

    def sft(self, rows: Sequence[Row]) -> float:
        """One update. Returns the mean loss before it."""

    def rl_step(self, prompts: np.ndarray) -> None:
        """Sample a group for each prompt and update once, so that the next samples come from the new weights."""

    def decode(self, prompts: np.ndarray) -> float:
        """Seconds from each reply's first token, which the prefill gives, to its last."""

    def checks(self) -> dict[str, float]:
        """Figures that show how it did the work."""


def advantages(replies: np.ndarray) -> np.ndarray:
    """For `[prompts, group, tokens]`. The reward is arbitrary but varied, so that every sample has a gradient."""
    rewards = replies.sum(-1) % 1000 / 1000
    centred: np.ndarray = rewards - rewards.mean(-1, keepdims=True)
    return centred


class Measured(NamedTuple):
    seconds: dict[str, float]
    """The median step of each workload."""
    first_loss: float


def measure(side: Side, work: Work, report: Report, name: str) -> Measured:
    """sft goes first: while LoRA's B matrix is zero, every side is the base model, so their losses must agree."""
    device, losses, medians = report.device, [], {}

    def timed(step: Callable[[], object]) -> float:
        started = clock(device)
        step()
        return clock(device) - started

    steps: dict[str, Callable[[int], float]] = {
        "sft": lambda n: timed(lambda: losses.append(side.sft(batches[n]))),
        "sft-long": lambda n: timed(lambda: side.sft(work.long_batch(n))),
        "rl-step": lambda n: timed(lambda: side.rl_step(work.rl_prompts(n))),
        "decode": lambda n: side.decode(work.decode_prompts(n)),
    }
    batches = [work.sft_batch(n) for n in range(work.warm_ups + work.repeats)]
    for workload, step in steps.items():
        seconds = [step(n) for n in range(len(batches))][work.warm_ups :]
        medians[workload] = statistics.median(seconds)
        report.note(f"{name} {workload} seconds", seconds)
    report.note(f"{name} checks", {"first_loss": losses[0]} | side.checks())
    return Measured(medians, losses[0])


def clock(device: torch.device) -> float:
    """The time once the device has finished all that it was given."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()
