"""Runs the passes that the scheduler plans, and turns their logits into tokens and results."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from .cached_attention import KvCache, Span
from .check import CheckedModel
from .config import Budgets
from .draw import draw, process
from .errors import NonFiniteError, settle
from .generation import SampleJob, SampleResult, TopK
from .lora import merge_routes
from .scheduler import Scheduler
from .sequence import Sample, Scores


class Sampler:
    def __init__(
        self, checked: CheckedModel, budgets: Budgets, eos: set[int], decode: Callable[[list[int]], str]
    ) -> None:
        self._backend, self._vocab_size = checked.backend, checked.model.vocab_size
        self._logit_rows, self._eos, self._decode = budgets.logit_rows, eos, decode
        self._kv = KvCache(budgets.kv_cache_tokens)
        self.scheduler = Scheduler(budgets, checked.backend.shares)
        self._samples: dict[SampleJob, list[Sample]] = {}
        self._unfinished: dict[SampleJob, int] = {}

    @property
    def busy(self) -> bool:
        return self.scheduler.busy

    def submit(self, job: SampleJob) -> None:
        samples = self._samples[job] = [Sample(job, index) for index in range(job.count)]
        self._unfinished[job] = job.count
        for sample in samples:
            if sample.finished:  # It asks for no tokens and has nothing to score.
                self._count_finished(job)
            else:
                self.scheduler.add(sample)

    def step(self) -> None:
        # Neighbours with one adapter share its product.
        plan = sorted(self.scheduler.schedule(), key=lambda entry: entry[0].lane)
        try:
            if plan:
                self._run(plan)
        except Exception as error:
            self.scheduler.reset()
            for sample, _ in plan:
                settle(sample.job.future, error)
        for job in [job for job in self._samples if job.future.done()]:
            del self._samples[job], self._unfinished[job]

    @torch.inference_mode()
    def _run(self, plan: Sequence[tuple[Sample, Span]]) -> None:
        features_RD = self._backend.extend([span for _, span in plan], self._kv)
        owners = [sample for sample, span in plan for _ in range(span.wanted)]
        broken: set[Sample] = set()
        for start in range(0, len(owners), self._logit_rows):
            chunk = slice(start, start + self._logit_rows)
            broken |= self._consume(features_RD[chunk], owners[chunk])
        for sample, _ in plan:
            if sample in broken:
                self.scheduler.remove(sample, keep_cached=False)
                settle(sample.job.future, NonFiniteError("the sampler's weights give logits that are not finite"))
            elif sample.finished:
                self.scheduler.remove(sample)
                self._count_finished(sample.job)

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
            job, scores = sample.job, sample.prompt_scores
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

    def _count_finished(self, job: SampleJob) -> None:
        self._unfinished[job] -= 1
        if not self._unfinished[job]:
            del self._unfinished[job]
            samples = self._samples.pop(job)
            prompt = samples[0].prompt_scores
            result = SampleResult(
                [sample.completion() for sample in samples],
                np.array(prompt.logprobs, dtype=np.float32),
                prompt.stacked_top(job.options.top_prompt_logprobs),
                samples[0].cached_tokens or 0,
            )
            settle(job.future, result)


def _record(targets: Sequence[Scores], logprobs_RV: Tensor, tokens_R: Tensor, top: int) -> None:
    for scores, logprob in zip(targets, logprobs_RV.gather(1, tokens_R[:, None])[:, 0].tolist(), strict=True):
        scores.logprobs.append(logprob)
    if top:
        values, tokens = (part.cpu().numpy() for part in logprobs_RV.topk(top))
        for scores, *row in zip(targets, tokens, values, strict=True):
            scores.top.append(TopK(*row))
