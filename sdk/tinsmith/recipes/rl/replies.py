"""Sampled replies, and how they are split into minibatches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

import tinsmith

from ...chat import Message, Rendered, Renderer
from ...data.preparing import Row
from .config import RlConfig

T = TypeVar("T")


@dataclass
class Reply:
    row: Row
    sample: tinsmith.SampledSequence
    text: str
    reward: float = 0.0
    scores: dict[str, float] = field(default_factory=dict)
    """The score from each reward source, before weights and penalties."""
    message: Message = field(default_factory=dict)
    """The sample as content, reasoning and tool calls."""
    engine: str = "tinsmith"
    old_logprobs: np.ndarray | None = None
    """The trainer's, from before the step's first update, if the loss needs them."""

    @property
    def length(self) -> int:
        return len(self.sample.tokens)

    @property
    def finished(self) -> bool:
        return self.sample.stop_reason == "stop"

    @cached_property
    def sequence(self) -> Rendered:
        """The sampled tokens themselves, which tokenizing the text again might not give."""
        return Rendered.of_reply(self.row.sequences[0].tokens, self.sample.tokens)

    def datum(self, **rows: Any) -> tinsmith.Datum:
        """For a policy loss. Each input is one number, one for each sampled token, or None to leave it out."""
        drawn = self.sample.drawn
        inputs = self._spread({"logprobs": (drawn or self.sample).logprobs, "old_logprobs": self.old_logprobs} | rows)
        return self.sequence.datum(**inputs, **({"draws": drawn.draws} if drawn else {}))

    def value_datum(self, **rows: Any) -> tinsmith.Datum:
        """Like `datum`, but without target tokens, for a critic."""
        return tinsmith.Datum(self.sequence.tokens[:-1], self._spread(rows))

    def _spread(self, rows: dict[str, Any]) -> dict[str, np.ndarray]:
        return {
            name: self.sequence.spread(values) for name, values in ({"mask": 1} | rows).items() if values is not None
        }

    def log_ratio(self, frozen: np.ndarray) -> np.ndarray:
        """The sampler's logprob minus the reference's, for each sampled token. The sum estimates the KL."""
        return np.asarray(self.sample.logprobs - frozen[-self.length :], np.float64)


Group = list[Reply]
"""The replies to one prompt."""


def ask(
    sampler: tinsmith.SamplingClient, row: Row, count: int, config: RlConfig, stream: Sequence[int], training: bool
) -> tinsmith.APIFuture[tinsmith.SampleResponse]:
    """Request `count` samples of the row's prompt, with a seed derived from `config.seed` and `stream`."""
    seed = int(np.random.default_rng([config.seed, *stream]).integers(2**63))
    params = tinsmith.SamplingParams(
        max_tokens=config.max_tokens,
        temperature=config.temperature,
        seed=seed,
        logprobs_mode="processed",  # The KL compares them with the reference's at the same temperature.
        skip_draws=not training,
    )
    return sampler.sample(row.sequences[0].tokens, count, params)


def read(row: Row, response: tinsmith.SampleResponse, renderer: Renderer) -> Group:
    reader = renderer.reader(row.example.prompt, row.example.tools)
    return [
        Reply(
            row,
            sample,
            renderer.text(sample.tokens, reader),
            message=reader.read(sample.tokens),
            engine=response.engine,
        )
        for sample in response.sequences
    ]


def minibatches(items: Sequence[T], config: RlConfig, step: int) -> Iterator[list[T]]:
    """The minibatches of all epochs. Each keeps its items in order, so that a group still shares its prompt."""
    random = np.random.default_rng([config.seed, 2, step])
    for _ in range(config.epochs):
        for places in np.array_split(random.permutation(len(items)), min(config.minibatches, len(items))):
            yield [items[place] for place in sorted(places)]
