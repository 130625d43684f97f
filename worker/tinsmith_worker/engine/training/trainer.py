"""Queues training jobs and fills passes with them, tenant by tenant."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch

from ..attention.tree import cut
from ..check import CheckedModel
from ..config import Budgets
from ..errors import settle
from ..memory.allotment import ModelSizes
from ..memory.pool import MemoryPool, Need
from ..out_of_memory import ShrinkingBudgets, is_out_of_memory, out_of_memory, require_device
from .jobs import MicroBatch, PartialResult, Run, TrainJob
from .long_passes import LongPasses
from .recorded_experts import tree_keys
from .scoring import MicroBatchResult
from .slicing import Slicing
from .training_pass import FRUGAL_LOGIT_ROWS, run_pass, working_bytes


class Trainer:
    def __init__(self, checked: CheckedModel, budgets: Budgets, sizes: ModelSizes, pool: MemoryPool) -> None:
        self._checked, self._shape, self._pool = checked, sizes.passes, pool
        slicing = Slicing(sizes.cost, budgets, checked.activation_token_bytes)
        self._long = LongPasses(checked, slicing, sizes.passes, pool)
        # Where memory is short, smaller passes are cheaper than recomputed ones.
        fitting = budgets.activation_bytes // checked.activation_token_bytes
        self._budgets = ShrinkingBudgets(replace(budgets, pass_tokens=min(budgets.pass_tokens, fitting)))
        # Tenants, and each tenant's runs, are in round-robin order: the one that leads a pass moves to the back.
        self._queues: dict[str, dict[Run, deque[MicroBatch]]] = {}
        self._progress: dict[TrainJob, PartialResult] = {}
        self._leader: Run | None = None

    @property
    def busy(self) -> bool:
        return bool(self._progress)

    def submit(self, job: TrainJob) -> None:
        queue = self._queues.setdefault(job.run.tenant, {}).setdefault(job.run, deque())
        # While memory suffices, the micro-batches depend only on the job, so a replay repeats the same arithmetic.
        queue.extend(self._cut(job, range(len(job.datums))))
        self._progress[job] = PartialResult()

    def step(self) -> None:
        self._prune()
        self._end_turn()
        if not self._queues:
            return
        lanes = list(self._lanes())
        # A long micro-batch stays at the head of its run's queue until its last slice.
        first = next(lane for lane in lanes if not self._long.takes(lane[0]) or self._long.ready(lane[0]))
        self._leader = first[0].job.run
        if self._long.takes(first[0]):
            self._run_slice(first)
        else:
            self._run(self._next_pass(first, [lane for lane in lanes if lane is not first]))
        self._prune()

    def _end_turn(self) -> None:
        """Move the last pass's leader to the back. Doing so before the next pass lets newly arrived work go first."""
        if self._leader and (lanes := self._queues.pop(self._leader.tenant, None)):
            self._queues[self._leader.tenant] = lanes
            if self._leader in lanes:
                lanes[self._leader] = lanes.pop(self._leader)

    def _next_pass(self, first: deque[MicroBatch], others: Sequence[deque[MicroBatch]]) -> list[MicroBatch]:
        micro_batches = [first.popleft()]
        room = self._budgets.budgets.pass_tokens - micro_batches[0].tokens if self._checked.backend.shares else 0
        for queue in [*others, first]:
            while queue and queue[0].tokens <= room and self._may_join(queue[0], micro_batches):
                micro_batches.append(queue.popleft())
                room -= micro_batches[-1].tokens
        return micro_batches

    def _may_join(self, joining: MicroBatch, micro_batches: Sequence[MicroBatch]) -> bool:
        """Whether a micro-batch may join this pass.

        In float32, a pass has at most one micro-batch of each run. Whether two shared a pass would depend on when the
        calls arrived and on the room that other runs left, and it changes the order of the gradient's sums.
        """
        if joining.job.backward != micro_batches[0].job.backward or self._long.takes(joining):
            return False
        beside_own = any(micro_batch.job.run is joining.job.run for micro_batch in micro_batches)
        return not (beside_own and self._checked.model.dtype is torch.float32)

    def _lanes(self) -> Iterator[deque[MicroBatch]]:
        """Every tenant's first run, then every tenant's second, and so on."""
        tenants = [list(lanes.values()) for lanes in self._queues.values()]
        for depth in range(max(map(len, tenants))):
            yield from (lanes[depth] for lanes in tenants if depth < len(lanes))

    def _cut(self, job: TrainJob, indices: Sequence[int]) -> list[MicroBatch]:
        sequences = [tree_keys(job.datums[index]) for index in indices]
        if self._checked.backend.shares:
            cuts = cut(sequences, self._budgets.budgets.pass_tokens, job.unit)
        else:
            units = [list(range(first, first + job.unit)) for first in range(0, len(sequences), job.unit)]
            cuts = [(places, sum(len(sequences[place]) for place in places)) for places in units]
        return [MicroBatch(job, [indices[place] for place in places], tokens) for places, tokens in cuts]

    def _run_slice(self, queue: deque[MicroBatch]) -> None:
        micro_batch = queue[0]
        try:
            with _timed([micro_batch]):
                result = self._long.step(micro_batch)
        except Exception as error:
            require_device(self._checked.model.device)
            if not is_out_of_memory(error):
                settle(micro_batch.job.future, error)
                return
        else:
            if result:
                self._long.remove(queue.popleft())
                self._record(micro_batch, result)
            return
        if not self._long.retry_frugally(micro_batch):
            # A whole pass holds up all other work, but it may borrow the KV cache, and keeps only the layers' inputs.
            self._long.remove(queue.popleft())
            self._run([micro_batch])

    def _run(self, micro_batches: list[MicroBatch], frugal: bool = False) -> None:
        budgets, first = self._budgets.budgets, micro_batches[0]
        if frugal:
            budgets = replace(budgets, logit_rows=min(budgets.logit_rows, FRUGAL_LOGIT_ROWS))
        try:
            results = self._timed_pass(budgets, micro_batches, frugal)
        except Exception as error:
            require_device(self._checked.model.device)
            short = is_out_of_memory(error)
            if len(micro_batches) == 1 and (frugal or not short):
                del self._progress[first.job]
                if short:
                    self._budgets.forget()
                datum = f"datum {first.job.index_of(first.indices[0])} of {first.tokens} tokens"
                settle(first.job.future, out_of_memory(datum) if short else error)
                return
        else:
            self._budgets.relax()
            for micro_batch in micro_batches:
                self._record(micro_batch, results[micro_batch])
            return
        # All retries are outside the handler, whose traceback holds the failed pass's memory.
        if not short:
            # A NaN crosses attention masks, so rerun each micro-batch alone to find the one that failed.
            for micro_batch in micro_batches:
                if micro_batch.job in self._progress:
                    self._run([micro_batch])
        elif len(micro_batches) == 1 and len(first.indices) == first.job.unit:
            self._run(micro_batches, frugal=True)
        else:
            self._requeue_smaller(micro_batches)

    def _timed_pass(
        self, budgets: Budgets, micro_batches: list[MicroBatch], frugal: bool
    ) -> dict[MicroBatch, MicroBatchResult]:
        def attempt(activation_bytes: int) -> dict[MicroBatch, MicroBatchResult]:
            # What the pool grants decides only how many layers are recomputed, which changes no result.
            return run_pass(self._checked, replace(budgets, activation_bytes=activation_bytes), micro_batches)

        with _timed(micro_batches):
            return self._pool.run(attempt, self._need(budgets, micro_batches, frugal))

    def _need(self, budgets: Budgets, micro_batches: list[MicroBatch], frugal: bool) -> Need:
        tokens, backward = sum(micro_batch.tokens for micro_batch in micro_batches), micro_batches[0].job.backward
        least = working_bytes(self._checked, self._shape, tokens, budgets.logit_rows, backward)
        if not backward:
            return Need(least, last_resort=frugal)
        kept = tokens * self._checked.activation_token_bytes
        least += sum(run.state.adapter.flat.nbytes for run in {micro_batch.job.run for micro_batch in micro_batches})
        return Need(least, last_resort=True) if frugal else Need(least, activations=kept)

    def _requeue_smaller(self, micro_batches: list[MicroBatch]) -> None:
        self._budgets.shrink(pass_tokens=sum(micro_batch.tokens for micro_batch in micro_batches))
        if len(micro_batches) == 1:  # Halve it here, since a long shared prompt would keep it whole under any budget.
            job, indices = micro_batches[0].job, micro_batches[0].indices
            half = len(indices) // (2 * job.unit) * job.unit
            micro_batches = [
                MicroBatch(job, indices[:half], micro_batches[0].tokens),
                MicroBatch(job, indices[half:], micro_batches[0].tokens),
            ]
        for micro_batch in reversed(micro_batches):
            self._queues[micro_batch.job.run.tenant][micro_batch.job.run].appendleft(micro_batch)
        for queue in self._lanes():
            smaller = [queue.popleft()] if queue and queue[0] in self._long else []
            smaller += [part for micro_batch in queue for part in self._cut(micro_batch.job, micro_batch.indices)]
            queue.clear()
            queue.extend(smaller)

    def _record(self, micro_batch: MicroBatch, result: MicroBatchResult) -> None:
        job, progress = micro_batch.job, self._progress[micro_batch.job]
        progress.add(micro_batch.indices, result.outputs, result.totals)
        if progress.datums == len(job.datums):
            del self._progress[job]
            settle(job.future, progress.whole())

    def _prune(self) -> None:
        """Drop the rest of failed and cancelled jobs, and empty queues."""
        self._progress = {job: progress for job, progress in self._progress.items() if not job.future.done()}
        self._long.keep_only(self._progress)
        for tenant, lanes in list(self._queues.items()):
            for run, queue in list(lanes.items()):
                if any(micro_batch.job not in self._progress for micro_batch in queue):
                    lanes[run] = deque(micro_batch for micro_batch in queue if micro_batch.job in self._progress)
                if not lanes[run]:
                    del lanes[run]
            if not lanes:
                del self._queues[tenant]
        if not self._queues:
            self._leader = None


@contextmanager
def _timed(micro_batches: Sequence[MicroBatch]) -> Iterator[None]:
    started = time.perf_counter()
    try:
        yield
    finally:
        for job in {micro_batch.job for micro_batch in micro_batches}:
            job.seconds += time.perf_counter() - started
