"""What goes into and comes out of sampling."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tinsmith.protocol.draws import Steering

from ..lora.adapter import Adapter
from .constraint import Constraint


@dataclass(frozen=True)
class SamplingOptions:
    max_tokens: int
    seed: int = 0
    temperature: float = 1.0
    """Zero is greedy."""
    top_k: int = 0
    """Zero keeps every token."""
    top_p: float = 1.0
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    """This and `presence_penalty` count the sample's own tokens, and `repetition_penalty` the prompt's too."""
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict, hash=False)
    stop_at_eos: bool = True
    stop_tokens: frozenset[int] = frozenset()
    stop_strings: tuple[str, ...] = ()
    processed_logprobs: bool = False
    """Report the logprobs of the distribution drawn from, not the model's own."""
    top_sample_logprobs: int = 0
    scored_prompt_tokens: int = 0
    """How many of the prompt's last tokens get a logprob; at most all but the first."""
    top_prompt_logprobs: int = 0
    prompt_alternatives: int = 0
    """How many tokens to draw in place of each prompt token but the first, at the temperature and untruncated."""
    score: bool = False
    """Read the adapter's scalar head at the prompt's last token."""
    record_draws: bool = True
    """Give each completion what a trainer needs to repeat its distributions."""

    @cached_property
    def steering(self) -> Steering:
        penalties = self.repetition_penalty, self.frequency_penalty, self.presence_penalty
        bias = np.fromiter(self.logit_bias, np.int32), np.fromiter(self.logit_bias.values(), np.float32)
        return Steering(self.temperature, *penalties, *bias)

    @property
    def records_distribution(self) -> bool:
        """A greedy token was certain, so under its own distribution nothing could be learned from it."""
        return self.record_draws and self.temperature > 0 and self.top_k != 1

    @property
    def truncates(self) -> bool:
        return self.temperature > 0 and (self.top_k > 0 or self.top_p < 1 or self.min_p > 0)


class Weights(NamedTuple):
    version: str
    adapter: Adapter | None


@dataclass(eq=False)
class Moving:
    """Weights that change while samples are drawn from them. Any thread may replace `latest`.

    A sample goes on with the new weights, and keeps the keys, values and states that earlier ones computed.
    """

    name: str
    """The jobs of one name count as one when the batch is shared out."""
    latest: Weights


class TopK(NamedTuple):
    """The likeliest tokens, `[rows, k]`, best first."""

    tokens: np.ndarray
    logprobs: np.ndarray


class Drawn(NamedTuple):
    """A datum's inputs `logprobs` and `draws`, for a sample that was not drawn from the model's own distribution."""

    logprobs: np.ndarray
    draws: np.ndarray


@dataclass(frozen=True)
class Completion:
    tokens: np.ndarray
    logprobs: np.ndarray
    stopped: bool
    """True if a stop token or string ended the sample, and is among its tokens. False if the length limit did."""
    top: TopK | None
    drawn: Drawn | None = None
    experts: np.ndarray | None = None
    """`[tokens, layers, k]`: those of the row that drew each token. None unless the model records its routing."""
    versions: Sequence[str] = ()
    """Of the weights that drew each token, if the job's are moving."""


class TokenEvent(NamedTuple):
    """One token of a sample, as soon as it is drawn."""

    sample: int
    offset: int
    """How many of the sample's tokens came before."""
    token: int
    logprob: float
    top: TopK | None
    """One row."""
    stopped: bool | None
    """As in `Completion`, or None if more will follow."""
    version: str = ""
    """As in `Completion`."""


@dataclass(frozen=True)
class SampleResult:
    completions: list[Completion]
    prompt_logprobs: np.ndarray
    """For the scored tokens only."""
    prompt_top: TopK | None
    cached_tokens: int
    """Prompt tokens that were found in the cache."""
    target_logprobs: np.ndarray | None = None
    """Shaped like the job's targets, with 0 for -1."""
    alternatives: TopK | None = None
    """In the order drawn, with raw logprobs. Row i stands in for prompt token i + 1."""
    score: float | None = None
    prompt_experts: np.ndarray | None = None
    """As in `Completion`, for the prompt's tokens but the last, which each sample computes for itself."""
    engine: str = ""
    """`vllm` if that computed the result in place of this engine. Recipes then correct for its gap to the trainer."""

    def experts_of(self, completion: Completion) -> dict[int, np.ndarray]:
        """`Datum.experts` for the prompt and this completion."""
        if self.prompt_experts is None or completion.experts is None:
            return {}
        return {0: self.prompt_experts, len(self.prompt_experts): completion.experts}


@dataclass(eq=False)
class SampleJob:
    """Cancel `future` to free the job's work."""

    prompt: np.ndarray
    count: int
    options: SamplingOptions
    adapter: Adapter | None = None
    version: str = ""
    """Names the adapter's weights. Jobs of one tenant and version share cached prefixes."""
    tenant: str = ""
    future: Future[SampleResult] = field(default_factory=Future)
    targets: np.ndarray | None = None
    """`[len(prompt) - 1, k]`. Row i has tokens to score in place of prompt token i + 1, or -1."""
    on_tokens: Callable[[list[TokenEvent]], None] | None = None
    """Called with each pass's new tokens, before `future` resolves. It must be quick and must not raise."""
    constraint: Constraint | None = None
    moving: Moving | None = None
    """Takes the place of `adapter` and `version`."""

    @property
    def weights(self) -> Weights:
        """What a sample that starts now is drawn from."""
        return self.moving.latest if self.moving else Weights(self.version, self.adapter)

    @property
    def steered(self) -> bool:
        """Whether anything changes its logits before the temperature applies."""
        return bool(self.constraint or self.options.steering.adjusts_tokens)

    @cached_property
    def distinct_prompt(self) -> np.ndarray:
        return np.unique(self.prompt)

    @property
    def longest(self) -> int:
        """The most tokens that one of its samples can have, with the prompt."""
        return len(self.prompt) + self.options.max_tokens

    @property
    def first_scored_row(self) -> int:
        return len(self.prompt) - 1 - self.options.scored_prompt_tokens

    @property
    def first_row(self) -> int:
        """The first position whose logits are needed."""
        if self.options.prompt_alternatives:
            return 0
        if self.targets is None:
            return self.first_scored_row
        return int(np.flatnonzero((self.targets >= 0).any(1)).min(initial=self.first_scored_row))
