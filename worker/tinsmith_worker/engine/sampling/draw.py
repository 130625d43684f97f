"""From logits to tokens."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice, repeat
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..layers.nucleus import Nucleus
from ..layers.softmaxes import Softmaxes
from ..model.shaping import Distribution, Shaping
from ..upload import Download, send
from .jobs import TopK
from .recorder import Draw
from .sequence import Sample
from .truncation import describe_kept, greedy, truncate

NOISE_BLOCK = 2048
"""About this many numbers are fetched from a sample's stream at a time: enough to pay for the call, and so few that a
step in which all samples fetch is still short."""


class _Group(NamedTuple):
    """Rows that were processed together, with their results still on the device."""

    rows: list[int]
    tokens_R: Tensor
    logprobs_R: Tensor
    top: Sequence[Tensor]
    """The likeliest tokens and their logprobs, or nothing."""
    draws: Sequence[Tensor] = ()
    """Each token's logprob as it was drawn, and after truncation its nucleus and floor. Nothing if not recorded."""


class Picks:
    """Picks each row's token on the device. That changes no sample's draws, so it is safe to repeat."""

    def __init__(
        self, logits_RV: Tensor, logprobs_RV: Tensor, owners: Sequence[Sample], softmaxes: Softmaxes, nucleus: Nucleus
    ) -> None:
        """This may overwrite the logits. They are wider than the logprobs if the unembedding is padded."""
        groups, self._vocab = list(_launch(logits_RV, logprobs_RV, owners, softmaxes, nucleus)), logprobs_RV.shape[1]
        self.tokens_R, logprobs_R = groups[0].tokens_R, groups[0].logprobs_R
        if len(groups) > 1:
            order_R = send(np.argsort([row for group in groups for row in group.rows]), logprobs_RV.device)
            self.tokens_R = torch.cat([group.tokens_R for group in groups])[order_R]
            logprobs_R = torch.cat([group.logprobs_R for group in groups])[order_R]
        self._layout = [(group.rows, len(group.top), len(group.draws)) for group in groups]
        # log_softmax has spread any NaN or infinity over its whole row.
        broken_R = logprobs_RV[:, 0].isnan()
        extras = (own for group in groups for own in (*group.top, *group.draws))
        self._download = Download([self.tokens_R, logprobs_R, broken_R, *extras])

    def read(self) -> tuple[list[int], list[float], list[TopK | None], list[Draw | None], list[int]]:
        """Each row's token, logprob, likeliest tokens and draw, and then the rows that are not finite."""
        tokens, logprobs, broken, *rest = self._download.read()
        tops: list[TopK | None] = [None] * len(tokens)
        draws: list[Draw | None] = [None] * len(tokens)
        extras = iter(rest)
        for rows, top_count, draw_count in self._layout:
            if top_count:
                for row, top in zip(rows, map(TopK, *islice(extras, top_count)), strict=True):
                    tops[row] = top
            if draw_count:
                for row, draw in zip(rows, map(Draw, repeat(self._vocab), *islice(extras, draw_count)), strict=True):
                    draws[row] = draw
        return tokens.tolist(), logprobs.tolist(), tops, draws, np.flatnonzero(broken).tolist()


def _launch(
    logits_RV: Tensor, logprobs_RV: Tensor, owners: Sequence[Sample], softmaxes: Softmaxes, nucleus: Nucleus
) -> Iterator[_Group]:
    scoring: dict[Sample, list[int]] = defaultdict(list)
    drawing: dict[str, list[int]] = defaultdict(list)
    for row, sample in enumerate(owners):
        prompt_rows = sample.first_drawing_row - sample.next_row
        if prompt_rows > 0 and len(scoring[sample]) < prompt_rows:
            scoring[sample].append(row)
        else:
            drawing[sample.kind].append(row)
    for sample, rows in scoring.items():
        tokens = sample.job.prompt[sample.next_row + 1 :][: len(rows)].astype(np.int64)
        own_RV, top = logprobs_RV[rows[0] : rows[-1] + 1], sample.job.options.top_prompt_logprobs
        read_prompt_rows(own_RV, sample, softmaxes)
        yield _group(rows, own_RV, send(tokens, own_RV.device), top)
    for rows in drawing.values():
        samples = [owners[row] for row in rows]
        own = slice(None) if len(rows) == len(owners) else send(np.array(rows), logprobs_RV.device)
        raw_RV = logprobs_RV[own]
        if samples[0].plain and logits_RV.shape == logprobs_RV.shape:
            tokens_R = _draw(raw_RV, samples, softmaxes)
            yield _group(rows, raw_RV, tokens_R, samples[0].options.top_sample_logprobs)
        else:
            yield _shaped_group(rows, samples, logits_RV[own], raw_RV, softmaxes, nucleus)


def _shaped_group(
    rows: list[int],
    samples: Sequence[Sample],
    logits_RV: Tensor,
    raw_RV: Tensor,
    softmaxes: Softmaxes,
    nucleus: Nucleus,
) -> _Group:
    """Draw from another distribution than the model's own."""
    options, vocab = samples[0].options, raw_RV.shape[1]
    if samples[0].steered:
        Shaping.of([_distribution(sample, vocab) for sample in samples]).apply(logits_RV)
    else:
        Shaping.tempered(len(rows), options.temperature, vocab).apply(logits_RV)
    if options.temperature == 0:
        shaped_RV = greedy(logits_RV)
    else:
        unchanged = options.temperature == 1 and not samples[0].steered and logits_RV.shape == raw_RV.shape
        shaped_RV = truncate(raw_RV if unchanged else softmaxes.log_softmax(logits_RV), options, nucleus)
    tokens_R = _draw(shaped_RV[:, :vocab], samples, softmaxes)
    nuclei: Sequence[Tensor] = ()
    if options.truncates and options.records_distribution:
        shaped_RV, *nuclei = describe_kept(logits_RV, shaped_RV, vocab, softmaxes)
    reported_RV = shaped_RV[:, :vocab] if options.processed_logprobs else raw_RV
    draws = (shaped_RV.gather(1, tokens_R[:, None])[:, 0], *nuclei) if options.records_distribution else ()
    return _group(rows, reported_RV, tokens_R, options.top_sample_logprobs)._replace(draws=draws)


def _distribution(sample: Sample, vocab: int) -> Distribution:
    job, mask = sample.job, sample.matcher and sample.matcher.mask
    allowed = np.frombuffer(mask + bytes(-len(mask) % 4), np.int32) if isinstance(mask, bytes) else None
    return Distribution(job.options.steering, vocab, job.distinct_prompt, sample.tokens[len(job.prompt) :], allowed)


def _group(rows: list[int], logprobs_RV: Tensor, tokens_R: Tensor, top: int) -> _Group:
    likeliest = logprobs_RV.topk(top)[::-1] if top else ()
    return _Group(rows, tokens_R, logprobs_RV.gather(1, tokens_R[:, None])[:, 0], likeliest)


def next_noise(samples: Sequence[Sample], vocab: int) -> np.ndarray:
    """The noise for one token of each sample. A sample keeps it until it expects that token."""
    side = _side(vocab)
    for sample in samples:
        if not sample.noise:
            rows = max(1, min(NOISE_BLOCK // (2 * side), sample.end_row - sample.next_row))
            block = noise(sample.random, rows, 1, vocab)
            # Each row becomes bytes, which are much quicker to join than arrays.
            sample.noise = block.ravel().view(f"V{block[0].nbytes}").tolist()[::-1]
    joined = bytearray().join([sample.noise[-1] for sample in samples])
    return np.frombuffer(joined, np.float32).reshape(-1, 2, 1, side)


def noise(stream: np.random.Generator, rows: int, count: int, vocab: int) -> np.ndarray:
    """What `Softmaxes.race` needs for `[rows, count]` tokens."""
    return stream.standard_exponential((rows, 2, count, _side(vocab))).astype(np.float32)


def _draw(logprobs_RV: Tensor, samples: Sequence[Sample], softmaxes: Softmaxes) -> Tensor:
    return softmaxes.race(logprobs_RV, send(next_noise(samples, logprobs_RV.shape[1]), logprobs_RV.device))[:, 0]


def _side(vocab: int) -> int:
    return math.isqrt(vocab - 1) + 1


def read_prompt_rows(logprobs_RV: Tensor, sample: Sample, softmaxes: Softmaxes) -> None:
    """Fill in target logprobs and alternatives for the prompt rows from `sample.next_row`. Safe to repeat."""
    job, results = sample.job, sample.results
    rows = slice(sample.next_row, sample.next_row + len(logprobs_RV))
    if job.targets is not None and results.targets is not None:
        targets_RK = job.targets[rows].astype(np.int64)
        found_RK = logprobs_RV.gather(1, send(targets_RK.clip(min=0), logprobs_RV.device))
        results.targets[rows] = np.where(targets_RK < 0, 0, found_RK.cpu().numpy())
    if results.alternatives is not None:
        # Each row has its own stream, so draws do not depend on how the prefill is chunked. The two-number spawn key
        # cannot collide with a sample's, which has one number.
        seeds = (np.random.SeedSequence(job.options.seed, spawn_key=(0, row)) for row in range(rows.start, rows.stop))
        tempered_RV = logprobs_RV.clone() if job.options.temperature else greedy(logprobs_RV)
        Shaping.tempered(len(tempered_RV), job.options.temperature).apply(tempered_RV)
        sizes = job.options.prompt_alternatives, logprobs_RV.shape[1]
        times_R2KS = np.concatenate([noise(np.random.default_rng(seed), 1, *sizes) for seed in seeds])
        tokens_RK = softmaxes.race(softmaxes.log_softmax(tempered_RV), send(times_R2KS, tempered_RV.device))
        results.alternatives.tokens[rows] = tokens_RK.cpu().numpy()
        results.alternatives.logprobs[rows] = logprobs_RV.gather(1, tokens_RK).cpu().numpy()
