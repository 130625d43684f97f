"""What sampling calls take and return."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from ..protocol import experts
from .inputs import TensorData

TopLogprobs = list[tuple[int, float]]
"""The likeliest tokens at one position with their logprobs, best first."""


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    max_tokens: int | None = None
    """None runs to the end of the context."""
    seed: int | None = None
    stop: str | Sequence[str] | Sequence[int] | None = None
    """Strings or token ids that end a sample, beside the model's own end token. `[]` never stops early."""
    temperature: float = 1.0
    """0 is greedy."""
    top_k: int = -1
    top_p: float = 1.0
    logprobs_mode: Literal["raw", "processed"] = "raw"
    """`raw` reports the model's own logprobs; `processed` those of the distribution that was drawn from."""
    min_p: float = 0.0
    """Drops the tokens that are less than this fraction as likely as the best one."""
    frequency_penalty: float = 0.0
    """Subtracted from a token's logit for each time that the sample has drawn it."""
    presence_penalty: float = 0.0
    """Subtracted from the logit of each token that the sample has drawn."""
    repetition_penalty: float = 1.0
    """Above 1, it weakens the tokens of the prompt and the sample, as in transformers."""
    logit_bias: Mapping[int, float] | None = None
    """Added to logits, by token id."""
    json_schema: Mapping[str, Any] | str | None = None
    """A sample that ends with a stop token matches this schema, or `regex`, or `grammar`. Give at most one of them."""
    regex: str | None = None
    grammar: str | None = None
    """In llguidance's dialect of Lark."""
    skip_draws: bool = False
    """Leaves out each sample's `drawn`, which only training needs."""


@dataclass(frozen=True)
class Drawn:
    """The loss inputs with which a datum trains on the distribution that its tokens were drawn from."""

    logprobs: list[float]
    """Each token's, under that distribution."""
    own: TensorData = field(repr=False)
    prompt: TensorData | None = field(default=None, repr=False)
    """The part of `draws` that the samples of one request share."""

    @property
    def draws(self) -> TensorData:
        """Describes the distributions. It has no row for each token, and those of several turns go end to end."""
        if self.prompt is None:
            return self.own
        return TensorData(np.concatenate([self.prompt.to_numpy(), self.own.to_numpy()]))

    def after(self, position: int) -> "Drawn":
        """For a later turn of a sequence, whose earlier turns have the draws of its tokens before `position`."""
        if self.prompt is None:
            return self
        new = experts.after(self.prompt.to_numpy(), position)
        return Drawn(self.logprobs, TensorData(np.concatenate([new, self.own.to_numpy()])))


@dataclass(frozen=True)
class SampledSequence:
    tokens: list[int]
    """Includes the stop token or stop string."""
    logprobs: list[float]
    stop_reason: Literal["stop", "length"]
    weight_version: str
    """The id of the sampler that made it."""
    topk_logprobs: list[TopLogprobs] | None = None
    drawn: Drawn | None = None
    """None with `skip_draws`, or if the sample is greedy or from the model's own distribution, and has no experts."""
    token_versions: list[str] = field(default_factory=list, repr=False)
    """For each token, the version of the weights that drew it. Only an in-flight sampler's differ from its own id."""

    @property
    def tokens_np(self) -> np.ndarray:
        return np.array(self.tokens, dtype=np.int32)

    @property
    def logprobs_np(self) -> np.ndarray:
        return np.array(self.logprobs, dtype=np.float32)


@dataclass(frozen=True)
class PromptAltTokens:
    """Both are `[len(prompt) - 1, k]`. Row i holds independent draws in place of prompt token i + 1."""

    tokens: TensorData
    logprobs: TensorData
    """The model's raw logprobs, regardless of the temperature."""


@dataclass(frozen=True)
class SampleResponse:
    sequences: list[SampledSequence]
    weight_version: str
    prompt_logprobs: list[float | None] | None = None
    """Entry i scores prompt token i. It is None for the first token, and for any that was not asked for."""
    topk_prompt_logprobs: list[TopLogprobs | None] | None = None
    prompt_cache_hit_tokens: int = 0
    target_prompt_logprobs: TensorData | None = None
    """Shaped like the `target_prompt_logprobs` argument of `sample`, with 0 wherever that argument has -1."""
    prompt_alt_tokens: PromptAltTokens | None = None
    score: float | None = None
    engine: str = "tinsmith"
    """What computed it: `tinsmith`, which also trains, or `vllm`."""
