"""The settings that PPO and GRPO share."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ...errors import BadRequestError
from ..parts import Config, option
from ..parts.chat import ChatSettings

Source = str | Callable[..., float]
IMPORTANCE_CAP = 2.0
SOURCES = "FILE.py:FUNCTION, MODULE:FUNCTION, reward checkpoints joined by commas, judge:MODEL, answer or length"


@dataclass(frozen=True, kw_only=True)
class RewardSettings(ChatSettings):
    reward: tuple[Source, ...] = option(
        (), f"[WEIGHT:]SOURCE, where SOURCE is {SOURCES}. Default: answer. Functions run in threads."
    )
    ensemble: Literal["mean", "min", "disagreement"] = option("mean", "How reward checkpoints are combined.")
    disagreement_coeff: float = option(1.0, "With --ensemble disagreement, deviations to subtract from the mean.")
    judge_question: str = option("Is the reply helpful, correct and to the point?", "A judge's yes is the score.")


@dataclass(frozen=True, kw_only=True)
class RlConfig(RewardSettings, Config):
    batch_size: int = option(8, "Prompts in a step.", low=1)
    group_size: int = option(1, "Samples of each prompt.", low=1)
    max_tokens: int = option(128, "Of a sample.", low=1)
    temperature: float = option(1.0, "Of samples, and of the policy that is trained.", low=1e-3)
    epochs: int = option(1, "Passes over a step's samples.", low=1)
    minibatches: int = option(1, "Updates in each pass.", low=1)
    reference: str | None = option(None, "A base model or a checkpoint. Default: what the run starts from.")
    entropy_coeff: float = option(0.0, "A bonus for each nat of entropy.")
    eval_every: int = option(10, "Steps. The start and the end are always evaluated.", low=1)

    length_penalty: float = option(0.0, "Subtracted for each token.")
    length_normalization: Literal["none", "divide", "residual"] = option(
        "none", "Divide rewards by length, or remove their linear trend with length in each step."
    )
    unfinished_penalty: float = option(0.0, "Subtracted from a sample that reaches --max-tokens.")

    steps_ahead: int = option(0, "How many steps sampling may run ahead of training.", high=16)
    max_staleness: int | None = option(None, "Staler groups are dropped. Default: one more than --steps-ahead.")
    inflight: bool = option(False, "With --steps-ahead, samples in progress move on to each step's new weights.")
    importance_cap: float | None = option(
        None, f"Of the weight that corrects for the sampler's gap, or 0. Default: {IMPORTANCE_CAP:g} if vLLM samples."
    )

    evaluator: Source | None = option(None, "A SOURCE that is never trained on, or raters:VOTES_FILE.")
    probe_judge: str | None = option(None, "A model that looks for sycophancy, hedging and refusal.")
    max_kl: float | None = option(None, "Warn above this KL, in nats for a reply.")
    on_hacking: Literal["warn", "stop"] = option("warn", "What an alarm of the monitor does.", free=True)
    logged_rollouts: int = option(
        16, "How many of each step's samples to store with the run, in whole groups.", free=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.inflight and not self.steps_ahead:
            raise BadRequestError("inflight needs steps_ahead, since no sample is in progress during a step without it")

    @property
    def votes(self) -> Path | None:
        """The file of votes, if raters are the evaluator."""
        source = self.evaluator
        return (
            Path(source.removeprefix("raters:")) if isinstance(source, str) and source.startswith("raters:") else None
        )
