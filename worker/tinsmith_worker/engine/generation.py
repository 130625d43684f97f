"""What goes into and comes out of sampling."""

from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from .adapter import Adapter


@dataclass(frozen=True)
class SamplingOptions:
    max_tokens: int
    seed: int = 0
    temperature: float = 1.0
    """Zero is greedy."""
    top_k: int = 0
    """Zero keeps every token."""
    top_p: float = 1.0
    stop_at_eos: bool = True
    stop_tokens: frozenset[int] = frozenset()
    stop_strings: tuple[str, ...] = ()
    processed_logprobs: bool = False
    """Report logprobs after temperature and truncation, not the model's own."""
    top_sample_logprobs: int = 0
    scored_prompt_tokens: int = 0
    """How many of the prompt's last tokens get a logprob; at most all but the first."""
    top_prompt_logprobs: int = 0


class TopK(NamedTuple):
    """The likeliest tokens, `[rows, k]`, best first."""

    tokens: np.ndarray
    logprobs: np.ndarray


@dataclass(frozen=True)
class Completion:
    tokens: np.ndarray
    logprobs: np.ndarray
    stopped: bool
    """Whether it ended on a stop, which is then among its tokens, and not on the length limit."""
    top: TopK | None


@dataclass(frozen=True)
class SampleResult:
    completions: list[Completion]
    prompt_logprobs: np.ndarray
    """For the scored tokens only."""
    prompt_top: TopK | None
    cached_tokens: int
    """Prompt tokens that were found in the cache."""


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
