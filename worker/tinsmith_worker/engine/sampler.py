"""Runs the passes that the scheduler plans, and turns their logits into tokens and results."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .cached_attention import KvCache
from .check import CheckedModel
from .config import Budgets
from .draw import draw, process
from .errors import NonFiniteError, settle
from .generation import SampleJob, TopK
from .routes import merge_routes
from .scheduler import Plan, Scheduler
from .sequence import Results, Sample, Scores


class Sampler:
    def __init__(
        self, checked: CheckedModel, budgets: Budgets, eos: set[int], decode: Callable[[list[int]], str]
    ) -> None:
        self._backend, self._vocab_size = checked.backend, checked.model.vocab_size
        self._logit_rows, self._eos, self._decode = budgets.logit_rows, eos, decode
        self._kv = KvCache(budgets.kv_cache_tokens)
        self.scheduler = Scheduler(budgets, checked.backend.shares)

    @property
    def busy(self) -> bool:
        return self.scheduler.busy

    def submit(self, job: SampleJob) -> None:
        first = Sample(job, Results())
        if first.finished:  # It asks for no tokens and has nothing to score.
            first.deliver()
        else:
            self.scheduler.add(first)

    def step(self) -> None:
        # Neighbours with one adapter share its product.
        plan = sorted(self.scheduler.schedule(), key=lambda entry: entry[0].lane)
        try:
            whole = not plan or self._run(plan)
        except Exception as error:
            whole = False
            for sample, _ in plan:
                settle(sample.job.future, error)
        if not whole:
            self.scheduler.reset()

    @torch.inference_mode()
    def _run(self, plan: Plan) -> bool:
        """Returns whether every planned slot was filled."""
        try:
            features_RD = self._backend.extend([span for _, span in plan], self._kv)
        except Exception as error:
            if len(plan) == 1:
                settle(plan[0][0].job.future, error)
                return False
        else:
            self._advance(plan, features_RD)
            return True
        # Find whose fault it was. The rest of that lane may need the slots left unfilled, so it sits out.
        spoiled = set()
        for sample, span in plan:
            if sample.lane not in spoiled and not self._run([(sample, span)]):
                spoiled.add(sample.lane)
        return not spoiled

    def _advance(self, plan: Plan, features_RD: Tensor) -> None:
        owners = [sample for sample, span in plan for _ in range(span.wanted)]
        broken: set[Sample] = set()
        for start in range(0, len(owners), self._logit_rows):
            chunk = slice(start, start + self._logit_rows)
            broken |= self._consume(features_RD[chunk], owners[chunk])
        for sample, _ in plan:
            if sample in broken:
                self.scheduler.remove(sample, keep_cached=False)
                error = NonFiniteError("the sampler's weights give logits that are not finite")
                settle(sample.job.future, error)
            elif sample.finished:
                self.scheduler.remove(sample)
                sample.deliver()

    def _consume(self, features_RD: Tensor, owners: Sequence[Sample]) -> set[Sample]:
        """Score prompt rows and draw from last rows. Returns the samples whose logits are not finite."""
        routes = merge_routes([(1, sample.job.adapter) for sample in owners])
        logprobs_RV = self._backend.logits(features_RD, routes).log_softmax(-1)[:, : self._vocab_size]
        # A NaN or infinity anywhere in a row has spread over all of it.
        broken = {sample for sample, bad in zip(owners, logprobs_RV[:, 0].isnan().tolist(), strict=True) if bad}
        scoring: dict[Sample, list[int]] = defaultdict(list)
        drawing: dict[tuple[float, int, float, bool, int], list[int]] = defaultdict(list)
        for row, sample in enumerate(owners):
            if sample in broken:
                continue
            o = sample.job.options
            if sample.next_row < len(sample.job.prompt) - 1:
                scoring[sample].append(row)
            elif o.max_tokens:
                drawing[o.temperature, o.top_k, o.top_p, o.processed_logprobs, o.top_sample_logprobs].append(row)
            sample.next_row += 1
        for sample, rows in scoring.items():
            job, scores = sample.job, sample.results.prompt
            first = len(job.prompt) - job.options.scored_prompt_tokens + len(scores.logprobs)
            tokens_R = torch.tensor(job.prompt[first : first + len(rows)], device=logprobs_RV.device)
            _record([scores] * len(rows), logprobs_RV[rows], tokens_R.long(), job.options.top_prompt_logprobs)
        for rows in drawing.values():
            self._draw(logprobs_RV if len(rows) == len(owners) else logprobs_RV[rows], [owners[r] for r in rows])
        return broken

    def _draw(self, raw_RV: Tensor, samples: Sequence[Sample]) -> None:
        options = samples[0].job.options
        processed_RV = process(raw_RV, options)
        tokens_R = draw(processed_RV, [sample.random for sample in samples])
        reported_RV = processed_RV if options.processed_logprobs else raw_RV
        _record([sample.scores for sample in samples], reported_RV, tokens_R, options.top_sample_logprobs)
        for sample, token in zip(samples, tokens_R.tolist(), strict=True):
            sample.append(token, self._eos, self._decode)


def _record(targets: Sequence[Scores], logprobs_RV: Tensor, tokens_R: Tensor, top: int) -> None:
    for scores, logprob in zip(targets, logprobs_RV.gather(1, tokens_R[:, None])[:, 0].tolist(), strict=True):
        scores.logprobs.append(logprob)
    if top:
        values, tokens = (part.cpu().numpy() for part in logprobs_RV.topk(top))
        for scores, *row in zip(targets, tokens, values, strict=True):
            scores.top.append(TopK(*row))
