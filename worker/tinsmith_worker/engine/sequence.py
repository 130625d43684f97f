"""One sample in progress. No tensor code."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from .generation import Completion, SampleJob, TopK
from .prefix_cache import Lease


@dataclass
class Scores:
    """Logprobs of consecutive tokens, and the likeliest alternatives to each."""

    logprobs: list[float] = field(default_factory=list)
    top: list[TopK] = field(default_factory=list)

    def stacked_top(self, k: int) -> TopK | None:
        if not k:
            return None
        tokens = np.array([row.tokens for row in self.top], dtype=np.int64).reshape(-1, k)
        return TopK(tokens, np.array([row.logprobs for row in self.top], dtype=np.float32).reshape(-1, k))


class Sample:
    """Sample `index` of a job. The first sample also scores the prompt."""

    def __init__(self, job: SampleJob, index: int) -> None:
        self.job, self.index = job, index
        self.tokens = job.prompt
        self.scores, self.prompt_scores = Scores(), Scores()
        self.next_row = len(job.prompt) - 1 - (job.options.scored_prompt_tokens if index == 0 else 0)
        """The first position whose logits are still needed. Earlier ones may come from the cache."""
        self.cached_tokens: int | None = None
        self.stopped = False
        # These last only while the sample is running.
        self.lease: Lease | None = None
        self.computed = 0
        self.memo: dict[str, Any] = {}

    @cached_property
    def random(self) -> np.random.Generator:
        """A stream of its own, so that neither siblings nor load change what this sample draws."""
        return np.random.default_rng(np.random.SeedSequence(self.job.options.seed, spawn_key=(self.index,)))

    @property
    def lane(self) -> tuple[str, str]:
        return self.job.tenant, self.job.version

    @property
    def finished(self) -> bool:
        scored = self.next_row >= len(self.job.prompt) - 1
        return scored and (self.stopped or len(self.scores.logprobs) == self.job.options.max_tokens)

    def append(self, token: int, eos: set[int], decode: Callable[[list[int]], str]) -> None:
        options = self.job.options
        self.tokens = np.append(self.tokens, token)
        self.stopped = (
            token in options.stop_tokens or (options.stop_at_eos and token in eos) or self._has_stop_string(decode)
        )

    def completion(self) -> Completion:
        return Completion(
            self.tokens[len(self.job.prompt) :],
            np.array(self.scores.logprobs, dtype=np.float32),
            self.stopped,
            self.scores.stacked_top(self.job.options.top_sample_logprobs),
        )

    def _has_stop_string(self, decode: Callable[[list[int]], str]) -> bool:
        stops = self.job.options.stop_strings
        if not stops:
            return False
        # A token is at least one byte, so a stop that the last token completes lies in this tail.
        start = max(len(self.job.prompt), len(self.tokens) - max(len(stop.encode()) for stop in stops) - 4)
        # Some tokenizers drop a leading space, so decode from one token earlier and cut that off.
        tail = self.tokens[start - 1 :].tolist()
        text = decode(tail).removeprefix(decode(tail[:1]))
        return any(stop in text for stop in stops)
