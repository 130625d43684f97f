"""The settings that the recipes share."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ...data import Data
from ...data.rows import Overlong
from ...errors import BadRequestError
from ...protocol.wire import show
from .chat import ChatSettings
from .settings import Settings, option


@dataclass(frozen=True, kw_only=True)
class FileSettings(Settings):
    column: tuple[str, ...] = option((), "NAME=YOURS reads a column as one of ours: prompt=Query, answer=meta.gold.")
    ignore_column: tuple[str, ...] = option(
        (), "A column that the model is not to be shown, though its name is one of ours."
    )
    encoding: str | None = option(None, "Of a text file. Default: UTF-8, or what a byte-order mark says.")

    @property
    def columns(self) -> dict[str, str | None]:
        if bad := [pair for pair in self.column if not all(pair.partition("="))]:
            raise BadRequestError(f"column is {show(bad[0])}; write NAME=YOURS, as in prompt=Query")
        mapped = {pair.partition("=")[0]: pair.partition("=")[2] for pair in self.column}
        return dict.fromkeys(self.ignore_column) | mapped


@dataclass(frozen=True, kw_only=True)
class LoopConfig(ChatSettings):
    model: str = option(about="A base model of the service, or a checkpoint to start from.")
    out: Path = option(about="For metrics and the state to resume from. The same command resumes.", free=True)
    steps: int | None = option(None, "Default: one pass over the training rows.", low=1, free=True)
    seed: int = option(0, "Fixes the adapter, the order of the rows and the samples.", high=2**32)
    batch_size: int = option(8, "Rows in a step.", low=1)
    rank: int = option(16, "Of a new adapter.", low=1, high=256)
    expert_rank: int | None = option(None, "Of each expert in a new adapter. Default: an eighth of the rank.", high=256)
    learning_rate: float = option(1e-4, "At its peak.")
    schedule: Literal["constant", "linear", "cosine"] = option("linear", "How it falls after the warm-up.")
    warmup_steps: int = option(0, "Over which it rises.")
    weight_decay: float = option(0.0, "AdamW's.")
    grad_clip_norm: float = option(1.0, "0 is none.")
    eval_every: int = option(50, "Steps. The start and the end are always evaluated.", low=1)
    save_every: int = option(20, "Steps between the checkpoints that a killed run resumes from.", low=1, free=True)
    tensorboard: bool = option(False, "Also write its event files.", free=True)
    wandb: str | None = option(None, "[ENTITY/]PROJECT in Weights & Biases, to send metrics to.", free=True)
    mlflow: str | None = option(None, "An experiment at MLFLOW_TRACKING_URI, to send metrics to.", free=True)

    def learning_rate_at(self, step: int, steps: int) -> float:
        """Steps count from 1. The schedule is still above 0 at the last step."""
        if step <= self.warmup_steps:
            return self.learning_rate * step / (self.warmup_steps + 1)
        return self.learning_rate * _DECAYS[self.schedule]((step - 1 - self.warmup_steps) / (steps - self.warmup_steps))


@dataclass(frozen=True, kw_only=True)
class Config(FileSettings, LoopConfig):
    data: Data = option(about="A file, a folder of shards, a quoted glob or a Hugging Face data set.", free=True)
    eval_data: Data | None = option(None, "Held-out rows, in place of a split column or a share.", free=True)
    eval_share: float = option(0.1, "Of the prompts, to hold out.", high=0.9)
    eval_rows: int = option(128, "The most held-out rows to evaluate on.")
    max_length: int | None = option(None, "Tokens of a row, or in RL of a prompt. Default: the context.", low=2)
    overlong: Overlong = option("error", "What to do with a longer row.")


_DECAYS: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1.0,
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
}
