"""Draws a job's samples on a server, with a request for each.

The tokens go through the engine's own `Sample`, which decides where a sample ends and writes its draws.
"""

import asyncio
import math
from contextlib import aclosing
from dataclasses import replace

import numpy as np

from tinsmith.protocol.draws import bitmap_words

from ...engine import SampleJob, SampleResult, TopK
from ...engine.sampling.recorder import Draw
from ...engine.sampling.sequence import Results, Sample
from ...runs.turns import Turns
from . import asking
from .adapters import Adapters
from .client import LostError, Row, UnservedError
from .completions import Completions


class Drawing:
    def __init__(self, job: SampleJob, completions: Completions, adapters: Adapters, turns: Turns) -> None:
        self._job, self._options, self._results = job, job.options, Results.awaited_by(job)
        self._completions, self._base, self._adapters, self._turns = completions, completions.base, adapters, turns

    async def run(self) -> SampleResult:
        try:
            async with asyncio.TaskGroup() as group:
                for index in range(self._job.count if self._options.max_tokens else 1):
                    group.create_task(self._draw(index))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return replace(self._job.future.result(), engine="vllm")

    async def _draw(self, index: int) -> None:
        async with self._turns.take((self, index), self._job.tenant):
            sample = Sample(self._job, self._results, index)
            while not sample.finished:
                sample.move_on()
                sample.started = True
                async with self._adapters.named(sample.adapter) as model:
                    if sample.read_row < sample.first_drawing_row:
                        await self._score_prompt(sample, model)
                    if not sample.finished:
                        await self._go_on(sample, model)
            sample.deliver()

    async def _score_prompt(self, sample: Sample, model: str) -> None:
        top = self._options.top_prompt_logprobs
        for row in (await self._completions.score(model, self._job.prompt, top))[sample.read_row :]:
            self._record(sample, row.token, row.logprob, _likeliest(row, top))

    async def _go_on(self, sample: Sample, model: str) -> None:
        """Draw until the sample ends, newer weights arrive, or vLLM stops at an end token or a length of its own."""
        options, offset = self._options, len(sample.scores.logprobs)
        if offset and (options.frequency_penalty or options.presence_penalty):
            raise UnservedError("it ended a sample early; start it with --generation-config vllm")
        own = {"max_tokens": options.max_tokens - offset, "seed": asking.seed_of(options, sample.index, offset)}
        async with aclosing(self._completions.stream(model, sample.tokens, options, **own)) as chunks:
            async for chunk in chunks:
                for row in chunk.rows:
                    if not sample.finished:
                        self._take(sample, row)
                if chunk.cached_tokens and sample.index == offset == 0:
                    self._results.cached_tokens = chunk.cached_tokens
                if not chunk.last and (sample.finished or self._job.weights.version != sample.version):
                    break
        if len(sample.scores.logprobs) == offset:
            raise LostError("it drew no token")
        if asking.needs_scoring(options):
            await self._make_raw(sample, model, offset)

    def _take(self, sample: Sample, row: Row) -> None:
        options, logprob, top = self._options, row.logprob, None
        if options.records_distribution and not sample.plain:
            sample.record_draw(self._describe(row))
        if options.processed_logprobs and options.temperature == 0:  # To us, a greedy token was certain.
            logprob, row = 0.0, row._replace(top=dict.fromkeys(row.top, -math.inf) | {row.token: 0.0})
        if not asking.needs_scoring(options):
            top = _likeliest(row, options.top_sample_logprobs)
        self._record(sample, row.token, logprob, top)
        if self._job.on_tokens and (event := sample.unreported()):
            self._job.on_tokens([event])

    def _record(self, sample: Sample, token: int, logprob: float, top: TopK | None) -> None:
        sample.expect(0)
        sample.record(token, logprob, top, self._base.eos, self._base.decode)

    def _describe(self, row: Row) -> Draw:
        """Truncation has kept exactly the tokens with a finite logprob, if it shows one that has none."""
        vocab = self._base.vocab_size
        if not self._options.truncates:
            return Draw(vocab, row.logprob)
        kept = {token: logprob for token, logprob in row.top.items() if logprob > -math.inf}
        if len(kept) == len(row.top) < vocab:
            raise UnservedError(f"over {asking.TIES} tokens tied with the last of top_k, so the draws are unknown")
        tokens_K, bits_W = np.fromiter(kept, np.uint32), np.zeros(bitmap_words(vocab), np.uint32)
        np.bitwise_or.at(bits_W, tokens_K >> 5, np.uint32(1) << (tokens_K & 31))
        return Draw(vocab, row.logprob, bits_W.view(np.int32), min(kept.values()) - max(kept.values()))

    async def _make_raw(self, sample: Sample, model: str, offset: int) -> None:
        """Replace the logprobs from `offset` on by the model's own."""
        scores, k = sample.scores, self._options.top_sample_logprobs
        rows = (await self._completions.score(model, sample.tokens, k))[sample.first_drawing_row + offset :]
        scores.logprobs[offset:] = [row.logprob for row in rows]
        if tops := scores.top(slice(offset, None)):
            tops.tokens[:], tops.logprobs[:] = zip(*filter(None, (_likeliest(row, k) for row in rows)), strict=True)


def _likeliest(row: Row, k: int) -> TopK | None:
    best = sorted(row.top, key=row.top.__getitem__, reverse=True)[:k]
    return TopK(np.array(best, np.int32), np.array([row.top[token] for token in best], np.float32)) if k else None
