"""A sample's *draws*: what the trainer needs to repeat the distribution that each of its tokens was drawn from.

Clients pass them on unread, as 32-bit words. A datum of several turns has the words of its samples, end to end.
A sample's words begin with any records of its experts, which `experts.py` describes.
Journals store them, so the layout below can change only with a new `MARK`.

Axes: L a sample's tokens, S its sets of allowed tokens, F their flips, B its bitmaps, W the words of a bitmap.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from . import experts

MARK = 0x31575244
MAX_VOCAB = 1 << 20
RANGES = {
    "temperature": (0, 1_000_000),
    "repetition_penalty": (0.1, 10),
    "frequency_penalty": (-2, 2),
    "presence_penalty": (-2, 2),
}
MAX_BIAS, MAX_BIASES = 100, 4096
ANY, LOST = -1, -2
"""In place of a set: every token was allowed, or the record had no room for a constraint's mask."""
_COUNTS = "start", "length", "vocab", "biases", "rows", "sets", "flips", "bitmaps"
_HEADER = np.dtype([("mark", "<i4"), *((name, "<u4") for name in _COUNTS), *((name, "<f8") for name in RANGES)])
_HEADER_WORDS = _HEADER.itemsize // 4
_REQUEST_WORDS = 1 << 25
_WHOLE = "it has no row for each token, so pass it on whole, even if you cut the other inputs short"


class Allowance(NamedTuple):
    """How many words one sample's draws may take. The API reserves them, and the sampler keeps to them."""

    fixed: int
    nuclei: int
    masks: int

    @classmethod
    def of(cls, samples: int, tokens: int, vocab: int, biases: int, truncated: bool, constrained: bool) -> "Allowance":
        share = _REQUEST_WORDS // samples
        masks = min(min(tokens, 64) * bitmap_words(vocab) + 8 * tokens, share) if constrained else 0
        nuclei = min(256 * tokens, 32_768 + 4 * tokens, share - masks) if truncated else 0
        return cls(_HEADER_WORDS + 2 * biases + 2 * tokens * (truncated or constrained), nuclei, masks)


@dataclass(frozen=True)
class Steering:
    """The options that reshape logits. With the tokens so far, they say how."""

    temperature: float = 1.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    bias_tokens: np.ndarray = field(default_factory=lambda: np.empty(0, np.int32))
    bias_amounts: np.ndarray = field(default_factory=lambda: np.empty(0, np.float32))

    @property
    def adjusts_tokens(self) -> bool:
        penalized = self.frequency_penalty or self.presence_penalty or self.repetition_penalty != 1
        return bool(penalized or len(self.bias_tokens))


@dataclass(frozen=True)
class Draws:
    """One sample's. `set_L` and `floor_L` are empty if it had neither truncation nor a constraint.

    A set of tokens is a base with some tokens flipped. Base 0 has no token, base 1 has all, and the others are the
    bitmaps. So a small nucleus is a list, and a mask that is much like an earlier one is their difference.
    """

    start: int
    """The row of a datum at which the first token was drawn."""
    length: int
    vocab: int
    steering: Steering
    set_L: np.ndarray
    floor_L: np.ndarray
    """For a nucleus too large to record, how far its last tempered logit lay below the best. Else minus infinity."""
    base_S: np.ndarray
    end_S: np.ndarray
    """Where each set's flips end."""
    flips_F: np.ndarray
    bitmaps_BW: np.ndarray
    """A bit for each token, lowest first."""

    def allowed(self, index: int) -> np.ndarray | None:
        """The bitmap of the sample's token `index`, or None for all tokens."""
        if not len(self.set_L) or (own := self.set_L[index]) == ANY:
            return None
        flipped = np.zeros(32 * bitmap_words(self.vocab), bool)
        flipped[self.flips_F[self.end_S[own - 1] if own else 0 : self.end_S[own]]] = True
        base = self.base_S[own]
        return np.asarray(pack_bits(flipped) ^ (self.bitmaps_BW[base - 2] if base > 1 else -base))

    def pack(self) -> np.ndarray:
        tokens, amounts = self.steering.bias_tokens, self.steering.bias_amounts
        counts = map(len, (tokens, self.set_L, self.base_S, self.flips_F, self.bitmaps_BW))
        options = (getattr(self.steering, name) for name in RANGES)
        header = np.array([(MARK, self.start, self.length, self.vocab, *counts, *options)], _HEADER)
        parts = header, tokens, amounts, self.set_L, self.floor_L, self.base_S, self.end_S, self.flips_F
        return np.concatenate([part.ravel().view(np.int32) for part in (*parts, self.bitmaps_BW)])


def bitmap_words(vocab: int) -> int:
    return -(-vocab // 32)


def pack_bits(flags: np.ndarray) -> np.ndarray:
    """Each row of `flags` must have a multiple of 32."""
    return np.packbits(flags, axis=-1, bitorder="little").view(np.int32)


def starting_at(words: np.ndarray, row: int) -> np.ndarray:
    """One sample's words, for a datum in which its first token is the target of `row`."""
    records, rest = experts.split_off(words)
    return np.concatenate([records, rest[:1], [row], rest[2:]]) if len(rest) else words


def unpack_experts(words: np.ndarray) -> Iterator[experts.ExpertRecord]:
    """The records of experts among a datum's words, which have been checked."""
    words = words.astype(np.int32, copy=False)
    while len(words):
        record, words = _read_any(words)
        if isinstance(record, experts.ExpertRecord):
            yield record


def unpack_draws(words: np.ndarray, targets: np.ndarray) -> Iterator[Draws]:
    return (record for record in unpack_records(words, targets) if isinstance(record, Draws))


def unpack_records(words: np.ndarray, targets: np.ndarray) -> Iterator[Draws | experts.ExpertRecord]:
    """The samples of a datum with these target tokens. The datum may end before its last sample does.

    Raises a `ValueError` for anything that no sampler could have written for them.
    """
    _require(words.dtype.kind == "i" and words.ndim == 1, "it must be a flat list of whole numbers")
    _require(np.array_equal(words, words := words.astype(np.int32, copy=False)), "it has a number beyond 32 bits")
    _require(len(words), f"it is empty; {_WHOLE}")
    _require(targets.ndim == 1, "it needs one target token at each position")
    row = 0
    while len(words):
        draws, words = _read_any(words)
        if isinstance(draws, experts.ExpertRecord):
            yield draws
            continue
        where = f"its sample at target {draws.start}"
        _require(row <= draws.start, f"{where} begins before the previous one ends")
        _require(draws.start < len(targets), f"{where} lies beyond the datum's {len(targets)} targets")
        row = draws.start + draws.length
        _check_sets(draws)
        _check_tokens(draws, targets[draws.start : row])
        yield draws


def _read_any(words: np.ndarray) -> tuple[Draws | experts.ExpertRecord, np.ndarray]:
    return experts.read_record(words) if words[0] == experts.MARK else _read(words)


def _read(words: np.ndarray) -> tuple[Draws, np.ndarray]:
    """The first sample, and the words after it."""
    _require(len(words) >= _HEADER_WORDS and words[0] == MARK, f"it is not the draws of a sample; {_WHOLE}")
    start, length, vocab, biases, rows, sets, flips, bitmaps, *options = words[:_HEADER_WORDS].view(_HEADER).item()[1:]
    sound = length > 0 and 0 < vocab <= MAX_VOCAB and biases <= MAX_BIASES and rows in (0, length)
    _require(sound, "its header is damaged")
    for (name, (low, high)), value in zip(RANGES.items(), options, strict=True):
        _require(low <= value <= high, f"its {name} is {value}, outside {low} to {high}")
    ends = np.cumsum([_HEADER_WORDS, biases, biases, rows, rows, sets, sets, flips, bitmaps * bitmap_words(vocab)])
    _require(ends[-1] <= len(words), f"it is cut short; {_WHOLE}")
    _, tokens, amounts, set_L, floor_L, base_S, end_S, flips_F, bitmaps_BW, rest = np.split(words, ends)
    amounts, floor_L = amounts.view(np.float32), floor_L.view(np.float32)
    _require(_within(tokens, 0, vocab - 1) and _within(amounts, -MAX_BIAS, MAX_BIAS), "its logit_bias is damaged")
    temperature, repetition, frequency, presence = options
    steering = Steering(temperature, repetition, frequency, presence, tokens, amounts)
    bitmaps_BW = bitmaps_BW.reshape(bitmaps, bitmap_words(vocab))
    return Draws(start, length, vocab, steering, set_L, floor_L, base_S, end_S, flips_F, bitmaps_BW), rest


def _check_sets(draws: Draws) -> None:
    bounds = np.concatenate([[0], draws.end_S])
    sound = (
        _within(draws.set_L, LOST, len(draws.base_S) - 1)
        and _within(draws.floor_L, -np.inf, 0)
        and _within(draws.base_S, 0, len(draws.bitmaps_BW) + 1)
        and _within(draws.flips_F, 0, 32 * bitmap_words(draws.vocab) - 1)
        and (np.diff(bounds) >= 0).all()
        and bounds[-1] == len(draws.flips_F)
        and (np.diff(_flip_keys(draws)) > 0).all()
    )
    _require(sound, "its sets of allowed tokens are damaged")


def _check_tokens(draws: Draws, tokens_L: np.ndarray) -> None:
    set_L, allowed_L = draws.set_L[: len(tokens_L)], tokens_L < draws.vocab
    _require(LOST not in set_L, "the constraint had more different masks than a sample has room to record")
    if allowed_L.all() and len(rows := np.flatnonzero(set_L != ANY)):
        tokens, sets = tokens_L[rows], set_L[rows].astype(np.int64)
        in_base, mapped = draws.base_S[sets] == 1, draws.base_S[sets] > 1
        words = draws.bitmaps_BW[draws.base_S[sets[mapped]] - 2, tokens[mapped] // 32]
        in_base[mapped] = words >> tokens[mapped] % 32 & 1
        keys, wanted = np.append(_flip_keys(draws), np.iinfo(np.int64).max), sets * MAX_VOCAB + tokens
        allowed_L[rows] = in_base ^ (keys[keys.searchsorted(wanted)] == wanted)
    bad = int(allowed_L.argmin())
    _require(
        allowed_L[bad],
        f"it does not allow the token {tokens_L[bad]} at target {draws.start + bad}, so it is another sample's",
    )


def _flip_keys(draws: Draws) -> np.ndarray:
    """A number for each pair of a set and one of its flips. They ascend."""
    return np.asarray(np.arange(len(draws.end_S)).repeat(np.diff(draws.end_S, prepend=0)) * MAX_VOCAB + draws.flips_F)


def _within(values: np.ndarray, low: float, high: float) -> bool:
    return bool(((low <= values) & (values <= high)).all())


def _require(sound: object, problem: str) -> None:
    if not sound:
        raise ValueError(problem)
