"""Typed settings. Each field is also a flag of `tinsmith train`."""

import math
from collections.abc import Callable
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

from ..._wire import show
from ...data.preparing import Overlong
from ...errors import BadRequestError


def option(default: Any = MISSING, about: str = "", low: float = 0, high: float = math.inf, free: bool = False) -> Any:
    """A number lies from `low` to `high`. A `free` option may change when a run is resumed."""
    return field(default=default, metadata={"about": about, "low": low, "high": high, "free": free})


@dataclass(frozen=True, kw_only=True)
class Settings:
    def __post_init__(self) -> None:
        hints = get_type_hints(type(self))
        for each in fields(self):
            value, hint = getattr(self, each.name), hints[each.name]
            low, high = each.metadata.get("low", 0), each.metadata.get("high", math.inf)
            if get_origin(hint) is tuple:
                items = value if isinstance(value, list | tuple) else [value]
                object.__setattr__(self, each.name, tuple(map(Path, items) if Path in get_args(hint) else items))
            elif isinstance(value, str) and Path in (hint, *get_args(hint)):
                object.__setattr__(self, each.name, Path(value))
            elif get_origin(hint) is Literal and value not in get_args(hint):
                raise BadRequestError(f"{each.name} is {show(value)}; it must be one of {', '.join(get_args(hint))}")
            elif type(value) in (int, float) and not (math.isfinite(value) and low <= value <= high):
                bound = f" and at most {high}" if high != math.inf else ""
                raise BadRequestError(f"{each.name} is {value}; it must be at least {low}{bound}")


@dataclass(frozen=True, kw_only=True)
class FileSettings(Settings):
    column: tuple[str, ...] = option((), "NAME=YOURS reads your column as one of ours, as in prompt=Query.")
    encoding: str | None = option(None, "Of a text file. Default: UTF-8, or what a byte-order mark says.")

    @property
    def columns(self) -> dict[str, str]:
        if bad := [pair for pair in self.column if not all(pair.partition("="))]:
            raise BadRequestError(f"column is {show(bad[0])}; write NAME=YOURS, as in prompt=Query")
        return {pair.partition("=")[0]: pair.partition("=")[2] for pair in self.column}


@dataclass(frozen=True, kw_only=True)
class LoopConfig(Settings):
    model: str = option(about="A base model of the service, or a checkpoint to start from.")
    out: Path = option(about="For metrics and the state to resume from. The same command resumes.", free=True)
    steps: int | None = option(None, "Default: one pass over the training rows.", low=1, free=True)
    seed: int = option(0, "Fixes the adapter, the order of the rows and the samples.", high=2**32)
    batch_size: int = option(8, "Rows in a step.", low=1)
    rank: int = option(16, "Of a new adapter.", low=1, high=256)
    learning_rate: float = option(1e-4, "At its peak.")
    schedule: Literal["constant", "linear", "cosine"] = option("linear", "How it falls after the warm-up.")
    warmup_steps: int = option(0, "Over which it rises.")
    weight_decay: float = option(0.0, "AdamW's.")
    grad_clip_norm: float = option(1.0, "0 is none.")
    eval_every: int = option(50, "Steps. The start and the end are always evaluated.", low=1)
    save_every: int = option(20, "Steps between the checkpoints that a killed run resumes from.", low=1, free=True)
    tensorboard: bool = option(False, "Also write its event files.", free=True)

    def learning_rate_at(self, step: int, steps: int) -> float:
        """Steps count from 1, and the last still learns."""
        if step <= self.warmup_steps:
            return self.learning_rate * step / (self.warmup_steps + 1)
        return self.learning_rate * _DECAYS[self.schedule]((step - 1 - self.warmup_steps) / (steps - self.warmup_steps))


@dataclass(frozen=True, kw_only=True)
class Config(FileSettings, LoopConfig):
    data: Path = option(about="JSONL, JSON, CSV, TSV or Parquet.", free=True)
    eval_data: Path | None = option(None, "Held-out rows, in place of a split column or a share.", free=True)
    eval_share: float = option(0.1, "Of the prompts, to hold out.", high=0.9)
    eval_rows: int = option(128, "The most held-out rows to evaluate on.")
    max_length: int | None = option(None, "Tokens of a row, or in RL of a prompt. Default: the context.", low=2)
    overlong: Overlong = option("error", "What to do with a longer row.")
    chat_template: bool = option(True, "Use the model's, if it has one.")


_DECAYS: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1.0,
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
}
