"""What changes a sample's logits before its temperature applies: the bias, the penalties and the constraint's mask."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ..upload import send
from .sequence import Sample

LOWEST = -1e30


def steer(logits_RV: Tensor, samples: Sequence[Sample]) -> Tensor:
    """The new logprobs, with the steps in transformers' order. It overwrites the logits, which must be contiguous."""
    _add(logits_RV, [sample.options.logit_bias for sample in samples])
    _penalize_repetition(logits_RV, samples)
    _add(logits_RV, [_occurrence_penalties(sample) for sample in samples])
    if samples[0].matcher:
        _mask(logits_RV, samples)
    return logits_RV.log_softmax(-1)


def _add(logits_RV: Tensor, amounts: Sequence[Mapping[int, float]]) -> None:
    if any(amounts):
        places_N = _places(logits_RV, [np.fromiter(own, np.int64, len(own)) for own in amounts])
        values = np.concatenate([np.fromiter(own.values(), np.float32, len(own)) for own in amounts])
        logits_RV.view(-1)[places_N] += send(values, logits_RV.device)


def _occurrence_penalties(sample: Sample) -> dict[int, float]:
    frequency, presence = sample.options.frequency_penalty, sample.options.presence_penalty
    return {token: -frequency * n - presence for token, n in sample.counts.items()} if frequency or presence else {}


def _penalize_repetition(logits_RV: Tensor, samples: Sequence[Sample]) -> None:
    penalties = np.array([sample.options.repetition_penalty for sample in samples], np.float32)
    if (penalties == 1).all():
        return
    seen = [
        np.append(sample.job.distinct_prompt, np.fromiter(sample.counts, np.int64)) if penalty != 1 else np.arange(0)
        for sample, penalty in zip(samples, penalties, strict=True)
    ]
    places_N, penalties_N = _places(logits_RV, seen), send(penalties.repeat(list(map(len, seen))), logits_RV.device)
    logits_N = logits_RV.view(-1)[places_N]
    logits_RV.view(-1)[places_N] = torch.where(logits_N < 0, logits_N * penalties_N, logits_N / penalties_N)


def _places(logits_RV: Tensor, tokens: Sequence[np.ndarray]) -> Tensor:
    """Where each row's tokens lie in the flattened logits."""
    return send(np.concatenate([own + row * logits_RV.shape[1] for row, own in enumerate(tokens)]), logits_RV.device)


def _mask(logits_RV: Tensor, samples: Sequence[Sample]) -> None:
    masks = [sample.matcher.mask for sample in samples if sample.matcher and isinstance(sample.matcher.mask, bytes)]
    bytes_N = send(np.frombuffer(bytearray().join(masks), np.uint8), logits_RV.device)
    offsets_RV = _offsets(logits_RV.device).index_select(0, bytes_N.int()).view(len(samples), -1)
    # Some models rule tokens out themselves, and those may be all that a mask allows.
    logits_RV.clamp_(min=LOWEST).add_(offsets_RV[:, : logits_RV.shape[1]])


@functools.cache
def _offsets(device: torch.device) -> Tensor:
    """For each byte of a mask, what to add to the logits of its eight tokens."""
    bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
    return send(np.where(bits, 0, -np.inf).astype(np.float32), device)
