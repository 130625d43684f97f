"""Logprobs under frozen weights."""

import hashlib
import sys
from collections import ChainMap
from collections.abc import Sequence
from typing import Protocol

import numpy as np

import tinsmith

from ...chat import Rendered

REMEMBERED_BYTES = 64 * 2**20
"""The size of the logprob cache, which never evicts. The held-out rows fill it first, and they recur most often."""


class Reference(Protocol):
    def logprobs(self, sequences: Sequence[Rendered]) -> list[np.ndarray]:
        """For each sequence, logprobs in the shape of its mask, and 0 where the mask is 0."""


class Frozen:
    def __init__(self, sampler: tinsmith.SamplingClient, remember: bool = False) -> None:
        """With `remember`, a sequence that comes again, in a later pass or evaluation, is not computed again."""
        self._sampler, self._room = sampler, REMEMBERED_BYTES if remember else 0
        self._known: dict[bytes, np.ndarray] = {}

    def logprobs(self, sequences: Sequence[Rendered]) -> list[np.ndarray]:
        """Only replies are scored, so that a shared prompt can come from the cache."""
        asks = [(each.tokens, each.scored_tail) for each in sequences]
        keys = [hashlib.sha256(np.array([*tokens, scored]).tobytes()).digest() for tokens, scored in asks]
        new = {key: ask for key, ask in zip(keys, asks, strict=True) if key not in self._known}
        found = ChainMap[bytes, np.ndarray]({}, self._known)
        for key, future in {key: self._sampler.compute_logprobs(*ask) for key, ask in new.items()}.items():
            found[key] = np.array([logprob or 0 for logprob in future.result()[1:]], np.float32)
            if self._room > 0:
                self._known[key] = found[key]
                self._room -= sys.getsizeof(found[key]) + sys.getsizeof(key)
        return [found[key] * each.mask for key, each in zip(keys, sequences, strict=True)]


class Tempered:
    """Reference logprobs at a temperature other than 1.

    A sampler scores text only at 1, so this uses `forward` on a run that is never trained.
    """

    def __init__(self, idle: tinsmith.TrainingClient, temperature: float) -> None:
        self._idle, self._options = idle, {"temperature": temperature}

    def logprobs(self, sequences: Sequence[Rendered]) -> list[np.ndarray]:
        data = [each.datum(mask=each.mask, logprobs=each.spread(0), advantages=each.spread(0)) for each in sequences]
        done = self._idle.forward(data, "importance_sampling", self._options, skip_unused_logprobs=True).result()
        return [
            own["logprobs"].to_numpy() * each.mask for own, each in zip(done.loss_fn_outputs, sequences, strict=True)
        ]
