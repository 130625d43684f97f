"""Runs the passes that the scheduler plans, and turns their logits into tokens and results."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from ..attention.cached_attention import KvCache, Span
from ..check import CheckedModel
from ..config import Budgets
from ..errors import NonFiniteError, settle
from ..lora.routes import merge_routes
from ..out_of_memory import ShrinkingBudgets, is_out_of_memory, out_of_memory, require_device
from .draw import pick_tokens
from .jobs import SampleJob, TokenEvent
from .scheduler import Plan, Scheduler
from .sequence import Results, Sample


class Sampler:
    def __init__(
        self, checked: CheckedModel, budgets: Budgets, eos: set[int], decode: Callable[[list[int]], str]
    ) -> None:
        self._backend, self._vocab_size = checked.backend, checked.model.vocab_size
        self._eos, self._decode, self._kv = eos, decode, KvCache(0)
        self.scheduler = Scheduler(budgets, checked.backend.shares, checked.cache_shape.window)
        self._recurrent = budgets.state_slots > 0
        self._device = checked.model.device
        self._stalled: dict[Sample, int] = {}
        """The samples of passes that ran out of memory, each with its `next_row` at that time."""
        self.resize(budgets)

    def resize(self, budgets: Budgets) -> None:
        """Free the KV cache, and then allocate one for these budgets, which must hold `longest_kv_tokens`.

        Cached prefixes are lost. Running samples keep their tokens, and compute their keys and values again.
        """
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
        first = Sample(job, Results.awaited_by(job))
        if first.finished:  # It asks for no tokens and has nothing to score.
            first.deliver()
        else:
            self.scheduler.add(first)

    def step(self) -> None:
        self.scheduler.budgets = self._budgets.budgets
        # Sorting by lane puts samples with the same adapter side by side, so they share its matmuls.
        plan = sorted(self.scheduler.schedule(), key=lambda entry: entry[0].lane)
        try:
            whole = not plan or self._run(plan)
        except Exception as error:
            whole = False
            self._fail(plan, error)
        # Budgets grow again only once the stalled samples advance, or one that never fits would retry for ever.
        stalled = self._stalled.items()
        self._stalled = {s: row for s, row in stalled if s.next_row == row and not (s.finished or s.job.future.done())}
        if not whole:
            self.scheduler.reset()
        elif not self._stalled:
            self._budgets.relax()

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
            if len(plan) == 1:
                settle(plan[0][0].job.future, error)
                return False
        else:
            self._advance(plan, features_RD)
            return True
        # Rerun each sample alone to find the failing one. The rest of its lane is skipped, since they may read the
        # slots that it left unfilled.
        spoiled = set()
        for sample, span in plan:
            if sample.lane not in spoiled and not self._run([(sample, span)]):
                spoiled.add(sample.lane)
        return not spoiled

    def _advance(self, plan: Plan, features_RD: Tensor) -> None:
        owners = [sample for sample, span in plan for _ in range(span.wanted)]
        broken: set[Sample] = set()
        rows = self._budgets.budgets.logit_rows
        try:
            for start in range(0, len(owners), rows):
                broken |= self._consume(features_RD[start : start + rows], owners[start : start + rows])
        finally:  # Even if a chunk fails, samples that earlier chunks finished must not be scheduled again.
            _report(plan)
            for sample, _ in plan:
                if sample in broken:
                    self.scheduler.remove(sample, keep_cached=False)
                    settle(sample.job.future, NonFiniteError("the sampler's weights give logits that are not finite"))
                elif sample.finished:
                    self.scheduler.remove(sample)
                    sample.deliver()

    def _consume(self, features_RD: Tensor, owners: Sequence[Sample]) -> set[Sample]:
        """Returns the samples whose logits are not finite. If this raises, no sample has changed."""
        routes = merge_routes([(1, sample.job.adapter) for sample in owners])
        logprobs_RV = self._backend.logits(features_RD, routes).log_softmax(-1)[:, : self._vocab_size]
        scores = self._scores(features_RD, owners)
        picks = pick_tokens(logprobs_RV, owners)
        broken = {sample for sample, pick in zip(owners, picks, strict=True) if pick is None}
        broken |= {sample for sample, score in scores.items() if not math.isfinite(score)}
        for sample, pick in zip(owners, picks, strict=True):
            if pick is None or sample in broken:
                continue
            if sample in scores and sample.next_row == len(sample.job.prompt) - 1:
                sample.results.score = scores[sample]
            if sample.next_row < len(sample.job.prompt) - 1:
                if sample.next_row >= sample.job.first_scored_row:
                    sample.results.prompt.add(pick.logprob, pick.top)
            elif sample.job.options.max_tokens:
                sample.scores.add(pick.logprob, pick.top)
                sample.append(pick.token, self._eos, self._decode)
            sample.next_row += 1
        return broken

    def _scores(self, features_RD: Tensor, owners: Sequence[Sample]) -> dict[Sample, float]:
        """The scalar head's value at the last row of each sample whose job still needs a score."""
        rows = {s: row for row, s in enumerate(owners) if s.job.options.score and s.results.score is None}
        hidden_RD = self._backend.hidden(features_RD)
        return {s: float(hidden_RD[row].float() @ s.job.adapter.head) for s, row in rows.items() if s.job.adapter}


def _report(plan: Plan) -> None:
    news: dict[SampleJob, list[TokenEvent]] = {}
    for sample, _ in plan:
        if sample.job.on_tokens and (part := sample.unreported()):
            news.setdefault(sample.job, []).append(part)
    for job, parts in news.items():
        if job.on_tokens and not job.future.done():
            job.on_tokens(parts)
