"""From the model's logits to those of the distribution that a token is drawn from.

The sampler and the trainer both call this and then `log_softmax`, so equal logits give them equal bits.
Axes: R rows, V the vocabulary or a rank's part of it, E adjusted logits, M masked rows, W the words of a bitmap.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tinsmith.protocol.draws import Steering

from ..upload import send

LOWEST, COLDEST = -1e8, 1e-30
"""Their quotient is finite in float32."""
WHOLE = 2**31 - 1
_NO_TOKENS = np.empty(0, np.int32)
_Edit = tuple[int, np.ndarray, np.ndarray]


class Distribution(NamedTuple):
    """How one token is drawn."""

    steering: Steering
    vocab: int = WHOLE
    """An unembedding may have more rows than there are tokens."""
    prompt: np.ndarray = _NO_TOKENS
    """Its distinct tokens."""
    drawn: np.ndarray = _NO_TOKENS
    """The sample's tokens so far."""
    allowed: np.ndarray | None = None
    """A bitmap."""
    floor: float = -math.inf
    """Drops each token whose tempered logit, minus the best one, is lower. `token` stays in any case."""
    token: int = 0


class Shaping(NamedTuple):
    """The distributions of some rows, as arrays of 32-bit numbers. An edit is a row, a token and a float's bits."""

    temperature_R: np.ndarray
    vocab_R: np.ndarray
    floor_R: np.ndarray
    token_R: np.ndarray
    biases_3E: np.ndarray
    repetitions_3E: np.ndarray
    occurrences_3E: np.ndarray
    masked_M: np.ndarray
    masks_MW: np.ndarray

    @classmethod
    def of(cls, rows: Sequence[Distribution]) -> "Shaping":
        masks = {index: row.allowed for index, row in enumerate(rows) if row.allowed is not None}
        masks_MW = np.zeros((len(masks), max(map(len, masks.values()), default=0)), np.int32)
        for mask_W, own in zip(masks_MW, masks.values(), strict=True):
            mask_W[: len(own)] = own
        biases, repetitions, occurrences = _edits(rows)
        return cls(
            np.array([max(row.steering.temperature or 1, COLDEST) for row in rows], np.float32),
            np.array([row.vocab for row in rows], np.int32),
            np.array([row.floor for row in rows], np.float32),
            np.array([row.token for row in rows], np.int32),
            _joined(biases),
            _joined(repetitions),
            _joined(occurrences),
            np.fromiter(masks, np.int32),
            masks_MW,
        )

    @classmethod
    def tempered(cls, rows: int, temperature: float, vocab: int = WHOLE) -> "Shaping":
        one = cls.of([Distribution(Steering(temperature), vocab)])
        return cls._make([*(array.repeat(rows) for array in one[:4]), *one[4:]])

    def apply(
        self, logits_RV: Tensor, first: int = 0, best: Callable[[Tensor], Tensor] = lambda own_R: own_R
    ) -> Callable[[Tensor], None]:
        """Overwrite the logits, in transformers' order of steps. Returns what takes a gradient back through them.

        A rank's logits begin at token `first`, and `best` takes the maximum over the ranks.
        """
        device, width = logits_RV.device, logits_RV.shape[1]
        biases, repetitions, occurrences = (
            _own(edits_3E, first, logits_RV) for edits_3E in (self.biases_3E, self.repetitions_3E, self.occurrences_3E)
        )
        if biases:
            logits_RV[biases.places] += biases.values_E
        if repetitions:
            logits_E, penalty_E = logits_RV[repetitions.places], repetitions.values_E
            logits_RV[repetitions.places] = torch.where(logits_E < 0, logits_E * penalty_E, logits_E / penalty_E)
            repetitions = repetitions._replace(values_E=torch.where(logits_E < 0, penalty_E, 1 / penalty_E))
        if occurrences:
            logits_RV[occurrences.places] += occurrences.values_E
        if len(self.masked_M):
            self._mask(logits_RV, first)
        if self.vocab_R.min() < first + width:
            beyond_RV = torch.arange(first, first + width, device=device) >= send(self.vocab_R, device)[:, None]
            logits_RV.masked_fill_(beyond_RV, -torch.inf)
        temperature_R1 = send(self.temperature_R, device)[:, None] if (self.temperature_R != 1).any() else None
        if temperature_R1 is not None:
            logits_RV.div_(temperature_R1)
        if (self.floor_R > -np.inf).any():
            low_RV = logits_RV - best(logits_RV.amax(-1))[:, None] < send(self.floor_R, device)[:, None]
            others_RV = torch.arange(first, first + width, device=device) != send(self.token_R, device)[:, None]
            logits_RV.masked_fill_(low_RV & others_RV, -torch.inf)

        def backward(dlogits_RV: Tensor) -> None:
            if temperature_R1 is not None:
                dlogits_RV.div_(temperature_R1)
            if repetitions:
                dlogits_RV[repetitions.places] *= repetitions.values_E

        return backward

    def _mask(self, logits_RV: Tensor, first: int) -> None:
        device, width = logits_RV.device, logits_RV.shape[1]
        bytes_MB = self.masks_MW.view(np.uint8)[:, first // 8 : -(-(first + width) // 8)]
        offsets_MV = _offsets(device).index_select(0, send(bytes_MB.flatten(), device).int())
        offsets_MV = offsets_MV.view(len(bytes_MB), 8 * bytes_MB.shape[1])[:, first % 8 :][:, :width]
        # Some models rule tokens out themselves, and those may be all that a mask allows.
        covered_RV = logits_RV.clamp_(min=LOWEST)[:, : offsets_MV.shape[1]]
        covered_RV.index_add_(0, send(self.masked_M, device), offsets_MV)


class _Edits(NamedTuple):
    places: tuple[Tensor, Tensor]
    values_E: Tensor


def _edits(rows: Sequence[Distribution]) -> tuple[list[_Edit], list[_Edit], list[_Edit]]:
    biases, repetitions, occurrences = [], [], []
    for index, row in enumerate(rows):
        if not (steering := row.steering).adjusts_tokens:
            continue
        tokens, counts = np.unique(row.drawn, return_counts=True)
        biases.append((index, steering.bias_tokens, steering.bias_amounts))
        if steering.repetition_penalty != 1:
            seen = np.append(row.prompt, tokens)
            repetitions.append((index, seen, np.full(len(seen), steering.repetition_penalty)))
        if steering.frequency_penalty or steering.presence_penalty:
            occurrences.append((index, tokens, -steering.frequency_penalty * counts - steering.presence_penalty))
    return biases, repetitions, occurrences


def _joined(edits: Sequence[_Edit]) -> np.ndarray:
    if not edits:
        return np.empty((3, 0), np.int32)
    rows, tokens, values = zip(*edits, strict=True)
    bits_E = np.concatenate(values, dtype=np.float32).view(np.int32)
    return np.array([np.repeat(rows, list(map(len, tokens))), np.concatenate(tokens), bits_E], np.int32)


def _own(edits_3E: np.ndarray, first: int, logits_RV: Tensor) -> _Edits | None:
    """The edits that fall on these logits, on their device."""
    if not (edits_3E := edits_3E[:, (first <= edits_3E[1]) & (edits_3E[1] < first + logits_RV.shape[1])]).size:
        return None
    rows_E, tokens_E, bits_E = send(np.ascontiguousarray(edits_3E), logits_RV.device)
    return _Edits((rows_E, tokens_E - first), bits_E.view(torch.float32))


@functools.cache
def _offsets(device: torch.device) -> Tensor:
    """For each byte of a mask, what to add to the logits of its eight tokens."""
    bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
    return send(np.where(bits, 0, -np.inf).astype(np.float32), device)
