"""What an episode's record holds."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from .inputs import ArrayLike, Datum
from .sampling import Drawn


@dataclass(frozen=True)
class RecordedCall:
    """One reply, with the tokens that the model was given and those that it drew."""

    prompt: list[int]
    tokens: list[int]
    logprobs: list[float]
    """The model's own, for each of `tokens`."""
    stop_reason: Literal["stop", "length"]
    weight_version: str
    token_versions: list[str]
    """As in `SampledSequence`."""


@dataclass(frozen=True)
class RecordedSequence:
    """Calls of which each extends the one before. All three arrays have an entry for each token."""

    tokens: np.ndarray
    mask: np.ndarray
    """1 for the sampled tokens that this sequence trains on. No other sequence trains on them."""
    logprobs: np.ndarray
    drawn: Drawn | None = None
    """For all of its tokens, if any reply was not drawn from the model's own distribution."""


@dataclass(frozen=True)
class EpisodeRecord:
    calls: list[RecordedCall]
    """In the order in which they were answered. A call with several choices is listed once for each."""
    sequences: list[RecordedSequence]
    overflowed: bool
    """Whether a call was refused because it did not fit the model's context."""

    def datums(self, advantage: float) -> list[Datum]:
        """A datum for each sequence, for any policy loss. Send them in one call, which computes shared starts once."""
        data = []
        for each in self.sequences:
            logprobs = np.array(each.drawn.logprobs) if each.drawn else each.logprobs
            rows = {"target_tokens": each.tokens, "mask": each.mask, "logprobs": logprobs}
            rows["advantages"] = each.mask * advantage
            inputs: dict[str, ArrayLike] = {name: row[1:] for name, row in rows.items()}
            data.append(Datum(each.tokens[:-1], inputs | ({"draws": each.drawn.draws} if each.drawn else {})))
        return data
