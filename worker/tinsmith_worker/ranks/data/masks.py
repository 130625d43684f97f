"""Lets a sample on another replica follow a grammar, whose process belongs to rank 0."""

import itertools
import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass

from ...engine import ConstraintError
from ...engine.sampling.constraint import Constraint, Matcher

Steps = list[tuple[int, int | list[int]]]
"""For a matcher's number, the token that it has drawn, or its stop tokens if it is new."""
Masks = dict[int, bytes | ConstraintError]


@dataclass(eq=False)
class _FarMatcher:
    number: int
    steps: Steps
    mask: bytes | ConstraintError | None = None

    def advance(self, token: int) -> None:
        self.mask = None
        self.steps.append((self.number, token))


class FarConstraint:
    """A replica's `Constraint` for one job."""

    def __init__(self, ask: Callable[[Steps], None]) -> None:
        self._ask, self._numbers = ask, itertools.count()
        self._unsent: Steps = []
        self._matchers: dict[int, _FarMatcher] = {}
        self._arrived = threading.Condition()

    def matcher(self, stop_tokens: Collection[int]) -> _FarMatcher:
        matcher = _FarMatcher(next(self._numbers), self._unsent)
        self._matchers[matcher.number] = matcher
        self._unsent.append((matcher.number, list(stop_tokens)))
        return matcher

    def exchange(self, seconds: float) -> None:
        if self._unsent:
            self._ask(self._unsent.copy())
            self._unsent.clear()
        with self._arrived:
            self._arrived.wait_for(lambda: all(own.mask is not None for own in self._matchers.values()), seconds)

    def take(self, masks: Masks) -> None:
        """Called on the link's thread, so that masks arrive while the pass runs."""
        with self._arrived:
            for number, mask in masks.items():
                self._matchers[number].mask = mask
            self._arrived.notify()


class MaskSource:
    """Rank 0's end of a `FarConstraint`."""

    def __init__(self, constraint: Constraint) -> None:
        self._constraint = constraint
        self._matchers: dict[int, Matcher] = {}
        self.asked: set[int] = set()

    def take(self, steps: Steps) -> None:
        for number, step in steps:
            if isinstance(step, int):
                self._matchers[number].advance(step)
            else:
                self._matchers[number] = self._constraint.matcher(step)
            self.asked.add(number)

    def collect(self, seconds: float) -> Masks:
        """The masks that were asked for and have arrived within this time."""
        self._constraint.exchange(seconds)
        masks = {number: mask for number in self.asked if (mask := self._matchers[number].mask) is not None}
        self.asked -= masks.keys()
        return masks
