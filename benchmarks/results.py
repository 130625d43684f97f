"""A workload's figures, and the verdict on each of its targets."""

import operator
import statistics
from dataclasses import dataclass, field
from typing import Literal

from .measure import Measurement

RELATIONS = {"at least": operator.ge, "at most": operator.le, "under": operator.lt}


@dataclass(frozen=True)
class Figure:
    title: str
    values: list[float]
    """One for each repeat."""
    unit: str
    peak_bytes: int | None = None
    flops: float | None = None
    """The FLOPs of one repeat, or of one token if the unit is tokens/s."""

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    def floor(self, matrix_rate: float) -> float | None:
        """The best possible figure: the work's matrix products alone, at the machine's full rate."""
        if self.flops is None:
            return None
        return matrix_rate / self.flops if self.unit == "tokens/s" else self.flops / matrix_rate

    def within_floor(self, matrix_rate: float, bound: float) -> "Target":
        """The target that this time is at most `bound` times its floor."""
        floor = self.floor(matrix_rate)
        return Target("Time against the arithmetic floor", floor and self.median / floor, "at most", bound, "x")


@dataclass(frozen=True)
class Target:
    title: str
    value: float | None
    """None where a side that it needs did not run."""
    relation: Literal["at least", "at most", "under"]
    bound: float
    unit: str

    @property
    def verdict(self) -> str:
        if self.value is None:
            return "not checked"
        return "met" if RELATIONS[self.relation](self.value, self.bound) else "missed"


@dataclass(frozen=True)
class Result:
    work: str
    measurements: dict[str, Measurement]
    figures: list[Figure]
    targets: list[Target]
    notes: list[str] = field(default_factory=list)
