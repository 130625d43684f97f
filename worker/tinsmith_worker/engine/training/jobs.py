"""What goes into and comes out of training."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from tinsmith.protocol.draws import Draws, unpack_draws
from tinsmith.protocol.losses import LOSSES, Loss

from ..errors import EngineError
from ..lora.optimizer import TrainState
from ..losses.compute import Totals


@dataclass(eq=False)
class Run:
    """A run as the engine sees it. Replace `state` only while none of its jobs is queued."""

    state: TrainState
    tenant: str = ""


@dataclass(frozen=True)
class Datum:
    tokens: np.ndarray
    inputs: Mapping[str, np.ndarray]
    """`target_tokens` and the loss's own inputs, each with a row per token, and `draws`, which has no rows."""
    experts: Mapping[int, np.ndarray] = field(default_factory=dict)
    """The experts that stretches of its tokens must use, each `[tokens, layers, k]` under its first position."""

    @cached_property
    def draws(self) -> list[Draws]:
        try:
            words = self.inputs.get("draws")
            return [] if words is None else list(unpack_draws(words, self.inputs["target_tokens"]))
        except ValueError as error:
            raise EngineError(f"a datum's draws cannot be used: {error}") from None


@dataclass(frozen=True)
class TrainResult:
    """Each list has an array for each datum, shaped like its `target_tokens`, or is empty."""

    metrics: dict[str, float]
    logprobs: list[np.ndarray] = field(default_factory=list)
    entropy: list[np.ndarray] = field(default_factory=list)
    values: list[np.ndarray] = field(default_factory=list)
    """The scalar head's outputs."""
    totals: Totals = field(default_factory=Totals)
    """What `metrics` follows from. Unlike those, the totals of a batch's parts can be added."""


@dataclass
class PartialResult:
    """Collects the results of a job's parts, whose datums may come in any order."""

    datums: int = 0
    totals: Totals = field(default_factory=Totals)
    outputs: dict[str, dict[int, np.ndarray]] = field(default_factory=dict)

    def add(self, indices: Sequence[int], outputs: Mapping[str, Sequence[np.ndarray]], totals: Totals) -> None:
        for name, arrays in outputs.items():
            self.outputs.setdefault(name, {}).update(zip(indices, arrays, strict=True))
        self.datums += len(indices)
        self.totals += totals

    def whole(self) -> TrainResult:
        outputs = {name: [own[index] for index in sorted(own)] for name, own in self.outputs.items()}
        return TrainResult(self.totals.metrics(), **outputs, totals=self.totals)


@dataclass(eq=False)
class TrainJob:
    """A forward pass over datums that were validated already, and usually a backward pass.

    If the job fails, the run's gradient may hold part of it and must be cleared before a step.
    """

    run: Run
    datums: Sequence[Datum]
    loss: str
    config: Mapping[str, Any] = field(default_factory=dict)
    backward: bool = True
    all_logprobs: bool = True
    """If False, rows that the loss does not read are not projected, and their logprob is 0."""
    first_index: int = 0
    """The index that error messages give to the first datum."""
    future: Future[TrainResult] = field(default_factory=Future)
    with_entropy: bool = False
    with_values: bool = False
    places: Sequence[int] | None = None
    """For a share of a larger job, where each of its datums is in that job."""
    seconds: float = field(default=0.0, init=False)
    """The total time of the passes that included this job."""

    def __post_init__(self) -> None:
        if self.loss not in LOSSES:
            raise EngineError(f"there is no loss {self.loss!r}; the losses are {', '.join(LOSSES)}")
        self.config = self.loss_spec.completed(self.config)

    def index_of(self, datum: int) -> int:
        """The index that error messages give to a datum."""
        return self.first_index + (datum if self.places is None else self.places[datum])

    @property
    def loss_spec(self) -> Loss:
        return LOSSES[self.loss]

    @property
    def returns_values(self) -> bool:
        return self.with_values or self.loss_spec.reads_head

    @property
    def reads_head(self) -> bool:
        return self.returns_values or "returns" in self.datums[0].inputs

    @property
    def unit(self) -> int:
        """How many consecutive datums must share a pass: 2 for a paired loss, and otherwise 1."""
        return 2 if self.loss_spec.paired else 1


@dataclass(frozen=True, eq=False)
class MicroBatch:
    """Datums of one job that go through the model together."""

    job: TrainJob
    indices: list[int]
    tokens: int
