"""From logits to tokens."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..upload import send
from .jobs import TopK
from .sequence import Sample
from .truncation import process


class Pick(NamedTuple):
    token: int
    logprob: float
    top: TopK | None


class _Group(NamedTuple):
    """Rows that were processed together, with their results still on the device."""

    rows: list[int]
    tokens_R: Tensor
    logprobs_R: Tensor
    top: tuple[Tensor, Tensor] | None


def pick_tokens(logprobs_RV: Tensor, owners: Sequence[Sample]) -> list[Pick | None]:
    """Pick each row's token, or None for a row that is not finite. If this raises, all RNG states are restored."""
    states = {sample: sample.random.bit_generator.state for sample in set(owners)}
    try:
        groups = list(_launch(logprobs_RV, owners))
        # The first device sync. log_softmax has spread any NaN or infinity over its whole row.
        broken = logprobs_RV[:, 0].isnan().tolist()
    except Exception:
        for sample, state in states.items():
            sample.random.bit_generator.state = state
        raise
    picks: list[Pick | None] = [None] * len(owners)
    for rows, tokens_R, logprobs_R, top in groups:
        tops = list(map(TopK, top[1].cpu().numpy(), top[0].cpu().numpy())) if top else [None] * len(rows)
        for row, token, logprob, own in zip(rows, tokens_R.tolist(), logprobs_R.tolist(), tops, strict=True):
            picks[row] = None if broken[row] else Pick(token, logprob, own)
    return picks


def _launch(logprobs_RV: Tensor, owners: Sequence[Sample]) -> Iterator[_Group]:
    scoring: dict[Sample, list[int]] = defaultdict(list)
    drawing: dict[tuple[float, int, float, bool, int], list[int]] = defaultdict(list)
    seen: Counter[Sample] = Counter()
    for row, sample in enumerate(owners):
        o = sample.job.options
        if sample.next_row + seen[sample] < len(sample.job.prompt) - 1:
            scoring[sample].append(row)
        else:
            drawing[o.temperature, o.top_k, o.top_p, o.processed_logprobs, o.top_sample_logprobs].append(row)
        seen[sample] += 1
    for sample, rows in scoring.items():
        tokens = sample.job.prompt[sample.next_row + 1 :][: len(rows)].astype(np.int64)
        own_RV, top = logprobs_RV[rows[0] : rows[-1] + 1], sample.job.options.top_prompt_logprobs
        read_prompt_rows(own_RV, sample)
        yield _group(rows, own_RV, send(tokens, own_RV.device), top)
    for rows in drawing.values():
        options = owners[rows[0]].job.options
        raw_RV = logprobs_RV if len(rows) == len(owners) else logprobs_RV[send(np.array(rows), logprobs_RV.device)]
        processed_RV = process(raw_RV, options)
        tokens_R = draw(processed_RV, [owners[row].random for row in rows])
        yield _group(
            rows, processed_RV if options.processed_logprobs else raw_RV, tokens_R, options.top_sample_logprobs
        )


def _group(rows: list[int], logprobs_RV: Tensor, tokens_R: Tensor, top: int) -> _Group:
    return _Group(
        rows, tokens_R, logprobs_RV.gather(1, tokens_R[:, None])[:, 0], logprobs_RV.topk(top) if top else None
    )


def draw(logprobs_RV: Tensor, streams: Sequence[np.random.Generator]) -> Tensor:
    """Draw one token for each row, each from its own random stream."""
    return draw_several(logprobs_RV, streams, 1)[:, 0]


def draw_several(logprobs_RV: Tensor, streams: Sequence[np.random.Generator], count: int) -> Tensor:
    """Draw `[rows, count]` independent tokens.

    The vocabulary is reshaped into a square. An exponential race (the Gumbel-max trick) picks a line, and another picks
    a token in it. That is exact and takes 2 sqrt(V) random numbers. Rounding changes a race only at a near tie, whereas
    in a search of the cumulative sum it can shift the boundary of every token.
    """
    rows, vocab = logprobs_RV.shape
    side = math.isqrt(vocab - 1) + 1
    square = F.pad(logprobs_RV, (0, side * side - vocab), value=-torch.inf).exp_().view(rows, side, side)
    times = np.stack([stream.standard_exponential((2, count, side)) for stream in streams], dtype=np.float32)
    times_R2KS = send(times.clip(min=1e-30), square.device)
    line_RK = (square.sum(-1)[:, None] / times_R2KS[:, 0]).argmax(-1)
    place_RK = (square[torch.arange(rows, device=square.device)[:, None], line_RK] / times_R2KS[:, 1]).argmax(-1)
    return (line_RK * side + place_RK).clamp_(max=vocab - 1)  # A row of NaN may pick anything.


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
        tempered_RV = process(logprobs_RV, replace(job.options, top_k=0, top_p=1.0))
        tokens_RK = draw_several(tempered_RV, list(map(np.random.default_rng, seeds)), job.options.prompt_alternatives)
        results.alternatives.tokens[rows] = tokens_RK.cpu().numpy()
        results.alternatives.logprobs[rows] = logprobs_RV.gather(1, tokens_RK).cpu().numpy()
