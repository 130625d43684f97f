"""Hands the shares of training jobs to the replicas, and sums their gradients in a fixed order.

A share starts from a gradient of zero, so its bits do not depend on where or when it is computed. It can therefore
go to whichever replica has the least to do. The sum is in host memory, through which the shares arrive anyway.
"""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace

from torch import Tensor

from ...engine import EngineError, NonFiniteError, Run, TrainJob, TrainResult, TrainState
from ...engine.config import Budgets
from ...engine.errors import settle
from ...engine.lora.optimizer import all_finite
from ...engine.out_of_memory import is_out_of_memory
from ...engine.training.jobs import PartialResult
from .shares import divide

OUTPUTS = "logprobs", "entropy", "values"


@dataclass
class _Batch:
    job: TrainJob
    waiting: deque[list[int]]
    """The datums of the shares that have not been handed out."""
    out: deque[TrainJob] = field(default_factory=deque)
    gradient: Tensor | None = None
    result: PartialResult = field(default_factory=PartialResult)


class Batches:
    def __init__(self, budgets: Budgets, replicas: Sequence[Callable[[TrainJob], None]]) -> None:
        """`replicas` has each one's `submit`."""
        self._budgets, self._replicas = budgets, replicas
        self._queues: dict[Run, deque[_Batch]] = {}
        self._loads: list[dict[Future[TrainResult], int]] = [{} for _ in replicas]
        """The tokens of each replica's unfinished shares."""

    @property
    def busy(self) -> bool:
        return bool(self._queues)

    def submit(self, job: TrainJob) -> None:
        shares = divide(job, len(self._replicas), self._budgets)
        (queue := self._queues.setdefault(job.run, deque())).append(_Batch(job, deque(shares)))
        self._hand_out(queue)

    def advance(self) -> None:
        """Add the shares whose turn has come, and hand out more."""
        for run, queue in list(self._queues.items()):
            while queue and self._collect(queue[0]):
                for share in queue.popleft().out:
                    share.future.cancel()
            self._hand_out(queue)
            if not queue:
                del self._queues[run]

    def _hand_out(self, queue: deque[_Batch]) -> None:
        for batch in queue:
            while batch.waiting and not batch.job.future.done() and self._has_room(queue):
                job, places = batch.job, batch.waiting.popleft()
                run = Run(TrainState(job.run.state.adapter), job.run.tenant)
                share = replace(job, run=run, datums=[job.datums[i] for i in places], places=places, future=Future())
                batch.out.append(share)
                self._start(share)

    def _has_room(self, queue: deque[_Batch]) -> bool:
        """Each share has a gradient of its own, so a run gets one for each replica, or two if one would soon idle."""
        for_each = 2 if min(map(len, self._loads)) < 2 else 1
        return sum(len(batch.out) for batch in queue) < for_each * len(self._replicas)

    def _start(self, share: TrainJob) -> None:
        replica = min(range(len(self._loads)), key=lambda each: sum(self._loads[each].values()))
        self._loads[replica][share.future] = sum(len(datum.tokens) for datum in share.datums)
        share.future.add_done_callback(self._loads[replica].pop)  # Unlike a sample, a share ends only on this thread.
        try:
            self._replicas[replica](share)
        except Exception as error:
            settle(share.future, error)

    def _collect(self, batch: _Batch) -> bool:
        """Returns whether the job has ended. The run's gradient changes only if all of the job has succeeded."""
        job = batch.job
        try:
            while batch.out and batch.out[0].future.done() and not job.future.done():
                self._add(batch, batch.out.popleft())
            if not (batch.out or batch.waiting or job.future.done()):
                self._finish(batch)
        except Exception as error:
            short = EngineError("the worker is out of memory for this run's adapter or its gradient")
            settle(job.future, short if is_out_of_memory(error) and not isinstance(error, EngineError) else error)
        return job.future.done()

    def _add(self, batch: _Batch, share: TrainJob) -> None:
        batch.job.seconds += share.seconds
        result = share.future.result()
        outputs = {name: arrays for name in OUTPUTS if (arrays := getattr(result, name))}
        batch.result.add(share.places or (), outputs, result.totals)
        if (gradient := share.run.state.gradient) is not None:
            batch.gradient = gradient.cpu() if batch.gradient is None else batch.gradient.add_(gradient.cpu())

    def _finish(self, batch: _Batch) -> None:
        run = batch.job.run
        if (gradient := batch.gradient) is not None:
            if not all_finite(gradient if run.state.gradient is None else gradient.add_(run.state.gradient.cpu())):
                raise NonFiniteError("the gradient is not finite")
            run.state = replace(run.state, gradient=gradient)
        settle(batch.job.future, batch.result.whole())
