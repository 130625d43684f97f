"""Runs the passes that the scheduler plans, and delivers their results."""

from collections import deque
from collections.abc import Callable, Iterable, Set

import numpy as np
import torch
from torch import Tensor

from ..attention.cached_attention import KvCache, Span
from ..check import CheckedModel
from ..config import Budgets
from ..errors import ConstraintError, NonFiniteError, settle
from ..model.backends import PackedBackend
from ..out_of_memory import ShrinkingBudgets, is_out_of_memory, out_of_memory, require_device
from .jobs import SampleJob, TokenEvent
from .masked_rows import fetch_masks, rows_that_draw
from .readout import Readout
from .scheduler import Plan, Scheduler
from .sequence import Results, Sample


class Sampler:
    def __init__(
        self, checked: CheckedModel, budgets: Budgets, eos: Set[int], decode: Callable[[list[int]], str]
    ) -> None:
        self._backend, self._vocab_size = checked.backend, checked.model.vocab_size
        self._eos, self._decode, self._kv = eos, decode, KvCache(0)
        self.scheduler = Scheduler(budgets, checked.backend.shares, checked.cache_shape.window)
        self._recurrent = budgets.state_slots > 0
        self._device, self._nucleus = checked.model.device, checked.model.operators.nucleus
        self._stalled: dict[Sample, int] = {}
        """The samples of passes that ran out of memory, each with its `next_row` at that time."""
        self.looks_ahead = self._device.type == "cuda" and isinstance(self._backend, PackedBackend)
        """Whether a step launches its pass before it reads the one before, so that the device never waits for the host.

        The new pass takes its tokens on the device, so it has a wasted row for each sample that has just stopped.
        Masks and penalties need those tokens on the host, so with them only the features are launched ahead.
        """
        self._unread: deque[Readout] = deque()
        self.resize(budgets)

    def resize(self, budgets: Budgets) -> None:
        """Free the KV cache, and then allocate one for these budgets, which must hold `longest_kv_tokens`.

        Cached prefixes are lost. Running samples keep their tokens, and compute their keys and values again.
        """
        self.catch_up()
        self._budgets = ShrinkingBudgets(budgets)
        self.scheduler.resize(budgets)
        self._kv.free()
        self._kv = KvCache(budgets.kv_cache_tokens, budgets.window_slots, budgets.state_slots)
        with torch.inference_mode():  # A dummy pass allocates the KV cache now, before runs can take its memory.
            self._backend.extend([Span(np.arange(2), 0, 0, None, np.arange(2))], self._kv)

    @property
    def wanted_kv_tokens(self) -> int:
        """The slots that the running samples, and the waiting ones that the batch has places for, need at the most."""
        return self.scheduler.wanted_slots

    @property
    def longest_kv_tokens(self) -> int:
        """The slots that the longest running or waiting sample needs at the most."""
        return self.scheduler.longest_sample

    @property
    def busy(self) -> bool:
        return self.scheduler.busy

    def submit(self, job: SampleJob) -> None:
        if job.constraint and not self._stop_tokens(job):
            raise ConstraintError("a constrained sample needs a stop token to end with, and this model has none")
        first = Sample(job, Results.awaited_by(job))
        if first.finished:  # It asks for no tokens and has nothing to score.
            first.deliver()
        else:
            self.scheduler.add(first)

    def step(self) -> None:
        self.scheduler.budgets = self._budgets.budgets
        plan = self.scheduler.schedule()
        try:
            self._ask_for_masks(plan)
            whole = self._run(plan) if plan else self._run_held()
        except Exception as error:
            whole = False
            self.catch_up()
            if plan:  # Otherwise the rows that were held back are computed again, and fail in that plan.
                self._fail(plan, error)
        if not (plan and whole and self.busy):
            self.catch_up()
        # Budgets grow again only once the stalled samples advance, or one that never fits would retry for ever.
        stalled = self._stalled.items()
        self._stalled = {s: row for s, row in stalled if s.next_row == row and not (s.finished or s.job.future.done())}
        if not whole:
            self.scheduler.reset()
        elif not self._stalled:
            self._budgets.relax()

    def catch_up(self) -> None:
        """Wait for every pass that has been launched, and deliver its results."""
        self._kv.drawn_R = None
        while self._unread:
            self._read_oldest()

    def _stop_tokens(self, job: SampleJob) -> frozenset[int]:
        return job.options.stop_tokens.union(self._eos if job.options.stop_at_eos else ())

    def _ask_for_masks(self, plan: Plan) -> None:
        """They are computed while the pass runs."""
        steered = [sample for sample, _ in plan if sample.steered]
        for sample in steered:
            if sample.job.constraint and sample.options.max_tokens and not sample.matcher:
                sample.matcher = sample.job.constraint.matcher(self._stop_tokens(sample.job))
        fetch_masks(steered)

    @torch.inference_mode()
    def _run_held(self) -> bool:
        self._advance([], torch.empty(0))
        return True

    def _fail(self, plan: Plan, error: Exception) -> None:
        require_device(self._device)
        if is_out_of_memory(error):
            rows = sum(span.rows for _, span in plan)
            used = {"logit_rows": min(self._budgets.budgets.logit_rows, rows)}
            if rows > len(plan):
                used["pass_tokens"] = min(self._budgets.budgets.pass_tokens, rows)
            if rows <= 2 * len(plan):
                used["max_sequences"] = len(plan)
            if self._budgets.shrink(**used) or self._budgets.shrink(max_sequences=len(plan)):
                # The samples keep their tokens, and go on in smaller passes.
                self._stalled |= {sample: sample.next_row for sample, _ in plan}
                return
            self._budgets.forget()
            error = out_of_memory(f"a sequence of {len(plan[0][1].tokens)} tokens")
        elif self._recurrent:
            # The pass has advanced some states, so its samples start over, in ever fewer, until one fails alone.
            if len(plan) > 1 and self._budgets.shrink(max_sequences=len(plan)):
                self._stalled |= {sample: sample.next_row for sample, _ in plan}
                return
            self._budgets.forget()
        for sample, _ in plan:
            settle(sample.job.future, error)

    @torch.inference_mode()
    def _run(self, plan: Plan) -> bool:
        """Returns whether every planned slot was filled."""
        try:
            features_RD = self._backend.extend([span for _, span in plan], self._kv)
        except Exception as error:
            if is_out_of_memory(error) or self._recurrent:
                raise
            require_device(self._device)
            self.catch_up()
            if len(plan) == 1:
                settle(plan[0][0].job.future, error)
                return False
        else:
            self._advance(plan, features_RD)
            return True
        # Rerun each sample alone to find the failing one. The rest of its lane is skipped, since they may read the
        # slots that it left unfilled. The same goes for a sample that the pass before has just failed.
        spoiled = {sample.lane for sample, _ in plan if sample.slot_table is None and not sample.finished}
        for sample, span in plan:
            if not sample.finished and sample.lane not in spoiled and not self._run([(sample, span)]):
                spoiled.add(sample.lane)
        return not spoiled

    def _advance(self, plan: Plan, features_RD: Tensor) -> None:
        owners: list[Sample] = []
        if any(sample.steered for sample in self.scheduler.running):
            features_RD, owners = self._steered_rows(plan, features_RD)
        else:
            for sample, span in plan:
                if span.wanted == 1:
                    owners.append(sample)
                else:
                    owners += [sample] * span.wanted
        # Even if a chunk fails, the earlier ones are read.
        self._unread.append(readout := Readout(self._backend, self._vocab_size, self._nucleus))
        rows = self._budgets.budgets.logit_rows
        for start in range(0, len(owners), rows):
            readout.launch(features_RD[start : start + rows], owners[start : start + rows], self._kv.experts)
        # A wasted row must not advance a recurrent state, and the device can tell a stop token but no stop string.
        if self.looks_ahead and owners and not (self._recurrent and any(s.options.stop_strings for s in owners)):
            self._kv.drawn_R = readout.drawn_or_stopped(self._eos) if self._recurrent else readout.drawn()
            while len(self._unread) > 1:
                self._read_oldest()
        else:
            self.catch_up()

    def _steered_rows(self, plan: Plan, features_RD: Tensor) -> tuple[Tensor, list[Sample]]:
        self.catch_up()
        rows = rows_that_draw(plan, features_RD, [s for s in self.scheduler.running if s.held is not None])
        for sample in self.scheduler.running:
            if sample.matcher and isinstance(sample.matcher.mask, ConstraintError):
                settle(sample.job.future, sample.matcher.mask)
        return rows

    def _read_oldest(self) -> None:
        readout = self._unread.popleft()
        samples = [sample for sample in dict.fromkeys(readout.owners) if sample.slot_table is not None]
        try:
            errors: dict[Sample, Exception] = {
                sample: NonFiniteError("the sampler's weights give logits that are not finite")
                for sample in readout.read(self._eos, self._decode)
            }
        except Exception as error:
            require_device(self._device)
            errors = dict.fromkeys(samples, error)
        _report(samples)
        for sample in samples:
            if sample in errors:
                self.scheduler.remove(sample, keep_cached=False)
                settle(sample.job.future, errors[sample])
            elif sample.finished:
                self.scheduler.remove(sample)
                sample.deliver()


def _report(samples: Iterable[Sample]) -> None:
    news: dict[SampleJob, list[TokenEvent]] = {}
    for sample in samples:
        if sample.job.on_tokens and (part := sample.unreported()):
            news.setdefault(sample.job, []).append(part)
    for job, parts in news.items():
        if job.on_tokens and not job.future.done():
            job.on_tokens(parts)
