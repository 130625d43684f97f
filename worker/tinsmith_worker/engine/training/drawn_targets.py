"""For each target of a micro-batch, the distribution that its token was drawn from."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tinsmith.protocol.draws import Draws, Steering

from ..model.shaping import Distribution, Shaping
from .jobs import Datum


@dataclass
class _Sample:
    draws: Draws
    datum: Datum
    first: int
    """Its first target in the micro-batch."""

    @cached_property
    def prompt(self) -> np.ndarray:
        return np.unique(self.datum.tokens[: self.draws.start + 1])

    def distribution(self, index: int) -> Distribution:
        draws = self.draws
        tokens = self.datum.inputs["target_tokens"][draws.start :]
        floor = draws.floor_L[index] if len(draws.floor_L) else -math.inf
        history = self.prompt, tokens[:index]
        return Distribution(draws.steering, draws.vocab, *history, draws.allowed(index), floor, tokens[index])


class DrawnTargets:
    def __init__(self, datums: Sequence[Datum], sizes: Sequence[int], temperature: float) -> None:
        """`sizes` counts each datum's targets. Those without draws have the model's distribution at `temperature`."""
        self._plain, self._samples = Distribution(Steering(temperature)), list[_Sample]()
        self._sample_N = np.full(total := sum(sizes), -1)
        self.kind_N = np.zeros(total, np.int64)
        """Targets of one kind on one node have the same distribution. Kind 0 is that of targets without draws."""
        shared: dict[tuple[float, int], int] = {}
        for datum, size, end in zip(datums, sizes, np.cumsum(sizes), strict=True):
            for draws in datum.draws:
                own = np.arange(first := end - size + draws.start, min(first + draws.length, end))
                self._sample_N[own], self.kind_N[own] = len(self._samples), own + 1
                self._samples.append(_Sample(draws, datum, first))
                if not (len(draws.set_L) or draws.steering.adjusts_tokens):
                    self.kind_N[own] = shared.setdefault((draws.steering.temperature, draws.vocab), first + 1)

    def shaping(self, targets: np.ndarray) -> Shaping | None:
        """A row for each of these targets, or None if none has draws."""
        return Shaping.of(list(map(self._distribution, targets))) if self.kind_N[targets].any() else None

    def _distribution(self, target: int) -> Distribution:
        if (number := self._sample_N[target]) < 0:
            return self._plain
        sample: _Sample = self._samples[number]
        return sample.distribution(target - sample.first)
