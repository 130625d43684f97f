"""Decides when each long micro-batch may start, and with how much memory."""

from collections.abc import Container
from dataclasses import dataclass, field

from ..check import CheckedModel
from ..memory.pass_shape import PassShape
from ..memory.pool import MemoryPool, Need
from .jobs import MicroBatch, TrainJob
from .recorded_experts import pack_runs
from .scoring import MicroBatchResult
from .sliced_pass import Steps, run_in_slices
from .slicing import Slicing
from .training_pass import FRUGAL_LOGIT_ROWS, working_bytes

KERNEL = "slice_attention"


@dataclass
class _Place:
    """A micro-batch's place in line, and its pass once that has started."""

    least_bytes: int
    frugal: bool = False
    """Whether it has run out of memory before. It then waits to start alone, and keeps only what it must."""
    held_bytes: int = 0
    need: Need = field(default_factory=lambda: Need(0))
    steps: Steps | None = None


class LongPasses:
    """Together they hold at most the budget for activations, and beyond that the keys and values of the largest.

    So one pass of any length can run, and shorter ones need not wait for its end.
    """

    def __init__(self, checked: CheckedModel, slicing: Slicing, shape: PassShape, pool: MemoryPool) -> None:
        self._checked, self._slicing, self._shape, self._pool = checked, slicing, shape, pool
        self._places: dict[MicroBatch, _Place] = {}
        """In the order of their arrival."""
        # A GPU makes slices only if their attention has passed its check. A CPU has an attention of its own.
        own = checked.model.device.type == "cpu" and KERNEL not in checked.kernels.inactive
        self._possible = checked.backend.shares and (own or KERNEL in checked.kernels.active)

    def __contains__(self, micro_batch: MicroBatch) -> bool:
        return micro_batch in self._places

    def takes(self, micro_batch: MicroBatch) -> bool:
        longest = max(len(micro_batch.job.datums[index].tokens) for index in micro_batch.indices)
        return self._possible and self._slicing.is_long(micro_batch.tokens, longest)

    def ready(self, micro_batch: MicroBatch) -> bool:
        """Whether it may take a step now. Asking gives it a place in line."""
        if micro_batch not in self._places:
            nodes = micro_batch.tokens
            least = self._slicing.least_bytes(nodes, nodes // self._slicing.rows, micro_batch.job.backward)
            self._places[micro_batch] = _Place(least)
        own, line = self._places[micro_batch], list(self._places.values())
        if own.steps:
            return True
        if own is not line[0] and not line[0].steps:  # No one overtakes a pass once all before it have ended.
            return False
        if not (started := self._started()):
            return True
        total = own.least_bytes + sum(place.held_bytes for place in started)
        largest = max(place.least_bytes for place in [own, *started])
        return not own.frugal and total - largest <= self._slicing.budgets.activation_bytes

    def step(self, micro_batch: MicroBatch) -> MicroBatchResult | None:
        """Run the next slice. If that raises, the pass is lost, and a further step starts it again."""
        place = self._places[micro_batch]
        steps, place.steps = place.steps, None
        if steps is None:
            place.steps, result = self._start(micro_batch, place)
            return result
        # Unlike a whole pass, a slice cannot be tried again, since it may have added part of its gradient.
        self._pool.run(lambda _: None, place.need)
        result, place.steps = next(steps), steps
        return result

    def retry_frugally(self, micro_batch: MicroBatch) -> bool:
        """Have a pass that ran out of memory start again with less. False if it has tried that."""
        place = self._places[micro_batch]
        tried, place.frugal = place.frugal, True
        return not tried

    def remove(self, micro_batch: MicroBatch) -> None:
        del self._places[micro_batch]

    def keep_only(self, jobs: Container[TrainJob]) -> None:
        self._places = {micro_batch: place for micro_batch, place in self._places.items() if micro_batch.job in jobs}

    def _started(self) -> list[_Place]:
        return [place for place in self._places.values() if place.steps]

    def _start(self, micro_batch: MicroBatch, place: _Place) -> tuple[Steps, MicroBatchResult | None]:
        checked, slicing, job = self._checked, self._slicing, micro_batch.job
        room = slicing.budgets.activation_bytes - sum(other.held_bytes for other in self._started())
        logit_rows = min(slicing.budgets.logit_rows, FRUGAL_LOGIT_ROWS) if place.frugal else slicing.budgets.logit_rows
        forest, (route,) = self._pool.run(
            lambda _: pack_runs({job.run: [micro_batch]}, checked.model.device), Need(job.run.state.adapter.flat.nbytes)
        )
        plan = slicing.plan(forest.positions, job.backward, room, place.frugal)
        working = working_bytes(checked, self._shape, slicing.rows, logit_rows, job.backward)
        working += int(job.backward * (1 - plan.recompute) * slicing.rows * checked.activation_token_bytes)
        place.held_bytes, place.need = plan.held_bytes, Need(working)

        def begin() -> tuple[Steps, MicroBatchResult | None]:
            return (steps := run_in_slices(checked, micro_batch, forest, route, plan, logit_rows)), next(steps)

        # Samples run between the slices, so these must not take the memory that samples count on.
        return self._pool.place(begin, plan.held_bytes + working)
