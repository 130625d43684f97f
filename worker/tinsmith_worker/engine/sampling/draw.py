"""From logits to tokens."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..layers.nucleus import Nucleus
from ..upload import Download, send
from .jobs import TopK
from .sequence import Sample
from .steering import steer
from .truncation import process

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


class Picks:
    """Picks each row's token on the device. That changes no sample's draws, so it is safe to repeat."""

    def __init__(self, logits_RV: Tensor, logprobs_RV: Tensor, owners: Sequence[Sample], nucleus: Nucleus) -> None:
        """This may overwrite the logits."""
        groups = list(_launch(logits_RV, logprobs_RV, owners, nucleus))
        self.tokens_R, logprobs_R = groups[0].tokens_R, groups[0].logprobs_R
        if len(groups) > 1:
            order_R = send(np.argsort([row for group in groups for row in group.rows]), logprobs_RV.device)
            self.tokens_R = torch.cat([group.tokens_R for group in groups])[order_R]
            logprobs_R = torch.cat([group.logprobs_R for group in groups])[order_R]
        self._rows_with_tops = [group.rows for group in groups if group.top]
        # log_softmax has spread any NaN or infinity over its whole row.
        broken_R = logprobs_RV[:, 0].isnan()
        self._download = Download([self.tokens_R, logprobs_R, broken_R, *(own for g in groups for own in g.top)])

    def read(self) -> tuple[list[int], list[float], list[TopK | None], list[int]]:
        """Each row's token, logprob and likeliest tokens, and then the rows that are not finite."""
        tokens, logprobs, broken, *likeliest = self._download.read()
        tops: list[TopK | None] = [None] * len(tokens)
        for rows, *top in zip(self._rows_with_tops, likeliest[::2], likeliest[1::2], strict=True):
            for row, own in zip(rows, map(TopK, *top), strict=True):
                tops[row] = own
        return tokens.tolist(), logprobs.tolist(), tops, np.flatnonzero(broken).tolist()


def _launch(logits_RV: Tensor, logprobs_RV: Tensor, owners: Sequence[Sample], nucleus: Nucleus) -> Iterator[_Group]:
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
        read_prompt_rows(own_RV, sample)
        yield _group(rows, own_RV, send(tokens, own_RV.device), top)
    for rows in drawing.values():
        samples = [owners[row] for row in rows]
        own = slice(None) if len(rows) == len(owners) else send(np.array(rows), logprobs_RV.device)
        options, raw_RV = samples[0].options, logprobs_RV[own]
        steered_RV = steer(logits_RV[own].contiguous(), samples) if samples[0].steered else raw_RV
        processed_RV = process(steered_RV, options, nucleus)
        tokens_R = draw(processed_RV, next_noise(samples, raw_RV.shape[1]))[:, 0]
        yield _group(
            rows, processed_RV if options.processed_logprobs else raw_RV, tokens_R, options.top_sample_logprobs
        )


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
    """What `draw` needs for `[rows, count]` tokens."""
    return stream.standard_exponential((rows, 2, count, _side(vocab))).astype(np.float32)


def draw(logprobs_RV: Tensor, noise_R2KS: np.ndarray) -> Tensor:
    """Draw `[rows, count]` independent tokens.

    The vocabulary is reshaped into a square. An exponential race (the Gumbel-max trick) picks a line, and another picks
    a token in it. That is exact and takes 2 sqrt(V) random numbers. Rounding changes a race only at a near tie, whereas
    in a search of the cumulative sum it can shift the boundary of every token.
    """
    rows, vocab = logprobs_RV.shape
    side = _side(vocab)
    # On a CPU, `exp` takes three times as long as this for the many infinities of a truncated row.
    square = F.pad(logprobs_RV, (0, side * side - vocab), value=-torch.inf).softmax(-1).view(rows, side, side)
    times_R2KS = send(noise_R2KS, square.device).clamp(min=1e-30)
    line_RK = (square.sum(-1)[:, None] / times_R2KS[:, 0]).argmax(-1)
    place_RK = (square[torch.arange(rows, device=square.device)[:, None], line_RK] / times_R2KS[:, 1]).argmax(-1)
    return place_RK.add_(line_RK, alpha=side).clamp_(max=vocab - 1)  # A row of NaN may pick anything.


def _side(vocab: int) -> int:
    return math.isqrt(vocab - 1) + 1


def read_prompt_rows(logprobs_RV: Tensor, sample: Sample) -> None:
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
        tempered_RV = process(logprobs_RV, replace(job.options, top_k=0, top_p=1.0, min_p=0.0))
        sizes = job.options.prompt_alternatives, logprobs_RV.shape[1]
        tokens_RK = draw(tempered_RV, np.concatenate([noise(np.random.default_rng(s), 1, *sizes) for s in seeds]))
        results.alternatives.tokens[rows] = tokens_RK.cpu().numpy()
        results.alternatives.logprobs[rows] = logprobs_RV.gather(1, tokens_RK).cpu().numpy()
