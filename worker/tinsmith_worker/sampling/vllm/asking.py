"""Which jobs vLLM computes as the engine would, and how it is asked for them. No I/O.

The server must report the logprobs of the distribution that it draws from. The model's own are then the same, or come
from scoring the sample afterwards, since a prompt's logprobs are always raw.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...engine import SampleJob, SamplingOptions
from .client import UnservedError

TEMPERATURES = 0.01, 2
"""vLLM refuses a higher one, and raises a lower one without an error."""
MOST_BIASES, MOST_STOP_TOKENS = 1024, 128
"""The sizes of its buffers on a GPU."""
TIES = 8
"""Top-k also keeps the tokens that tie with its last, so this many more are asked for."""
MOST_NUCLEUS = 256 - TIES


@dataclass(frozen=True)
class Limits:
    context_length: int
    unserved_sites: Mapping[str, str]
    """Why vLLM cannot take an adapter on a site."""
    scores_prompts: bool
    needs_experts: bool
    """Whether draws must record each token's experts."""

    def require_served(self, job: SampleJob) -> None:
        if reason := self._obstacle(job):
            raise UnservedError(reason)

    def _obstacle(self, job: SampleJob) -> str | None:
        options, (coldest, hottest) = job.options, TEMPERATURES
        counts_tokens = options.frequency_penalty or options.presence_penalty
        sites = adapter.layout.sites if (adapter := job.weights.adapter) else ()
        of_prompt = {
            "it does not read a scalar head, as include_score asks": options.score,
            "it does not score target_prompt_logprobs": job.targets is not None,
            "a server that takes adapters on lm_head gives wrong prompt logprobs": (
                options.scored_prompt_tokens and not self.scores_prompts
            ),
            "it does not draw prompt_alt_tokens_k": options.prompt_alternatives,
            f"the prompt and max_tokens exceed its context of {self.context_length}": job.longest > self.context_length,
            "it records no experts for routing replay; set skip_draws": self.needs_experts and options.record_draws,
        }
        of_samples = {
            "it enforces json_schema, regex and grammar by other rules": job.constraint,
            f"its temperature is 0, or from {coldest} to {hottest}": (
                options.temperature and not coldest <= options.temperature <= hottest
            ),
            "it applies min_p before top_p, not after": options.truncates and options.min_p and options.top_p < 1,
            f"its logit_bias has at most {MOST_BIASES} tokens": len(options.logit_bias) > MOST_BIASES,
            f"draws after top_p or min_p need a top_k of at most {MOST_NUCLEUS}; set that, or skip_draws": (
                records_nucleus(options) and not 0 < options.top_k <= MOST_NUCLEUS
            ),
            "it streams raw logprobs only at temperature 0 or 1, without truncation, penalties or bias": (
                job.on_tokens and needs_scoring(options)
            ),
            "a server that takes adapters on lm_head has no raw logprobs for such samples; ask for processed ones": (
                needs_scoring(options) and not self.scores_prompts
            ),
            "frequency_penalty and presence_penalty would start anew at each new weight version": (
                job.moving and counts_tokens
            ),
        }
        found = [reason for reason, holds in (of_prompt | (of_samples if options.max_tokens else {})).items() if holds]
        found += [self.unserved_sites[site.name] for site in sites if site.name in self.unserved_sites]
        return found[0] if found else None


def is_shaped(options: SamplingOptions) -> bool:
    """Whether vLLM reports other logprobs than the model's own. For a greedy token it applies no temperature."""
    return options.temperature not in (0, 1) or options.truncates or options.steering.adjusts_tokens


def needs_scoring(options: SamplingOptions) -> bool:
    return is_shaped(options) and not options.processed_logprobs


def records_nucleus(options: SamplingOptions) -> bool:
    return options.truncates and options.records_distribution


def parameters(options: SamplingOptions, eos: frozenset[int], vocab: int) -> dict[str, Any]:
    """Every one is given, or vLLM would take it from the model's generation config."""
    stops = sorted(options.stop_tokens | eos if options.stop_at_eos else options.stop_tokens)
    tops = 0 if needs_scoring(options) else options.top_sample_logprobs
    return {
        "temperature": options.temperature,
        "top_k": min(options.top_k, vocab),
        "top_p": options.top_p,
        "min_p": options.min_p,
        "frequency_penalty": options.frequency_penalty,
        "presence_penalty": options.presence_penalty,
        "repetition_penalty": options.repetition_penalty,
        "logit_bias": dict(options.logit_bias) or None,
        "logprobs": min(max(tops, options.top_k + TIES if records_nucleus(options) else 0), vocab),
        "watermarking": False,
        # The worker decides where a sample ends. These only spare vLLM the tokens after that.
        "ignore_eos": True,
        "stop_token_ids": stops[:MOST_STOP_TOKENS],
    }


def seed_of(options: SamplingOptions, sample: int, offset: int) -> int:
    """A sample that goes on from `offset` gets a new stream, or its later tokens would repeat the earlier noise."""
    return int(np.random.SeedSequence(options.seed, spawn_key=(sample, offset)).generate_state(1, np.uint64)[0]) >> 1
