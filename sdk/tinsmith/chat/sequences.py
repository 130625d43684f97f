"""A sequence to train on: first as text with weights, then as tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..types import Datum
from ..types.inputs import ArrayLike
from .vocabulary import Vocabulary


@dataclass(frozen=True)
class Rendered:
    tokens: list[int]
    weights: np.ndarray
    """For each token but the first, the weight of its loss."""

    @classmethod
    def of_reply(cls, prompt: Sequence[int], reply: Sequence[int]) -> "Rendered":
        return cls([*prompt, *reply], np.array([0] * (len(prompt) - 1) + [1] * len(reply), np.float32))

    @cached_property
    def mask(self) -> np.ndarray:
        """For each token but the first, 1 if it carries loss."""
        return (self.weights > 0).astype(np.float32)

    @property
    def loss_tokens(self) -> int:
        return int(self.mask.sum())

    @property
    def scored_tail(self) -> int:
        """How many tokens there are from the first with loss to the end. Those before may come from a cache."""
        return len(self.mask) - int(self.mask.argmax())

    def spread(self, values: "ArrayLike | float") -> np.ndarray:
        """A per-token loss input: `values` (a scalar, or one per token with loss) where the mask is 1, else 0."""
        row = np.zeros_like(self.mask)
        row[self.mask > 0] = np.asarray(values)
        return row

    def datum(self, **inputs: ArrayLike) -> Datum:
        return Datum(self.tokens[:-1], {"target_tokens": self.tokens[1:], **inputs})

    def cut(self, length: int) -> "Rendered":
        return Rendered(self.tokens[:length], self.weights[: length - 1])


class Span(NamedTuple):
    text: str
    weight: float


class Exchange(NamedTuple):
    context: str
    """What the reply's prompt adds to the text before it."""
    reply: Sequence[Span]
    """The reply's text, including its end token."""


@dataclass
class Draft:
    """The text of one training sequence: replies whose prompts each extend the previous prompt and reply."""

    exchanges: list[Exchange] = field(default_factory=list)
    text: str = ""

    def add(self, prompt: str, reply: Sequence[Span]) -> None:
        self.exchanges.append(Exchange(prompt[len(self.text) :], reply))
        self.text = prompt + "".join(span.text for span in reply)

    def tokenize(self, vocabulary: Vocabulary) -> Iterator[Rendered]:
        """Tokenize so that each prompt gets the same tokens as it would alone.

        If a token would straddle the boundary of a reply, a new sequence starts at the next prompt.
        """
        tokens: list[int] = []
        weights: list[float] = []
        text, continues = "", False
        for context, reply in self.exchanges:
            more, continues = vocabulary.encode_after(text, context) if continues else ([], False)
            text += context
            if not continues:
                if tokens:
                    yield Rendered(tokens, np.array(weights[1:], np.float32))
                tokens, weights, more, continues = [], [], vocabulary.encode(text), True
            tokens += more
            weights += [0] * len(more)
            for span in reply:
                more, natural = vocabulary.encode_after(text, span.text)
                text, continues = text + span.text, continues and natural
                tokens += more
                weights += [span.weight] * len(more)
        yield Rendered(tokens, np.array(weights[1:], np.float32))
