"""Chooses between our kernel and torch's own operation, where both can do the work."""

import logging
import math
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch

logger = logging.getLogger(__name__)

Candidate = TypeVar("Candidate")
LEAD = 1.1
"""How much faster than the first candidate another must be, so that noise does not choose."""


class Choices:
    """Candidates round differently, so a choice that is on record is repeated without a timing."""

    def __init__(self, recorded: Mapping[str, str], timed: bool) -> None:
        """Unless `timed`, a kernel without a record takes its first candidate."""
        self.recorded, self._timed = dict(recorded), timed
        self.made: dict[str, str] = {}
        """The name of the chosen candidate, by kernel."""

    def choose(
        self,
        kernel: str,
        candidates: Mapping[str, Candidate],
        check: Callable[[Candidate], object],
        time: Callable[[Candidate], float],
    ) -> Candidate:
        """The fastest candidate that passes `check`. If none does, this raises the first one's error."""
        first, recorded = next(iter(candidates)), self.recorded.get(kernel)
        names = [name for name in candidates if self._timed or name in (first, recorded)]
        times: dict[str, float] = {}
        errors: dict[str, Exception] = {}
        for name in sorted(names, key=lambda name: name != recorded):
            try:
                check(candidates[name])
                needs_timing = self._timed and len(names) > 1 and name != recorded
                times[name] = _time_if_it_fits(time, candidates[name]) if needs_timing else 0.0
            except Exception as error:  # A compiler or a driver can fail in any way.
                logger.info("%s cannot use %s: %s: %s", kernel, name, type(error).__name__, error)
                errors[name] = error
            if recorded in times:
                break
        if not times:
            raise errors[first]
        chosen = self.made[kernel] = min(times, key=lambda name: times[name] * (1 if name == first else LEAD))
        if times[chosen]:
            logger.info("%s uses %s (%s)", kernel, chosen, ", ".join(f"{n} {ms:.3g} ms" for n, ms in times.items()))
        return candidates[chosen]


def _time_if_it_fits(time: Callable[[Candidate], float], candidate: Candidate) -> float:
    """A timing can be larger than any pass that the model leaves room for, so that must not turn its kernel off."""
    try:
        return time(candidate)
    except torch.OutOfMemoryError:
        return math.inf
