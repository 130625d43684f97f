"""Writes a sample's draws as its tokens arrive, within the room that the API has reserved. No tensor code."""

from typing import NamedTuple

import numpy as np

from tinsmith.protocol.draws import ANY, LOST, Allowance, Draws, bitmap_words

from .jobs import Drawn, SampleJob

BURST = 16
"""A nucleus may take this many times a token's share of the room that is left."""
SET_WORDS = 2


class Draw(NamedTuple):
    """What the device reports of one token's distribution."""

    vocab: int
    logprob: float
    nucleus: np.ndarray | None = None
    """The bitmap of the tokens that truncation kept."""
    floor: float = -np.inf


class Recorder:
    def __init__(self, job: SampleJob, vocab: int) -> None:
        self._job, self._vocab, options = job, vocab, job.options
        self._constrained = job.constraint is not None
        sizes = job.count, options.max_tokens, vocab, len(options.logit_bias)
        _, self._nucleus_room, self._mask_room = Allowance.of(*sizes, options.truncates, self._constrained)
        self._logprobs: list[float] = []
        self._rows: list[tuple[int, float]] = []
        self._sets: dict[tuple[int, bytes], int] = {}
        """Numbers each set, by its base and its flips."""
        self._bases_BW = np.array([[0], [-1]], np.int32).repeat(bitmap_words(vocab), 1)

    def add(self, draw: Draw, mask: object) -> None:
        """`mask` is the constraint's, if there is one."""
        if draw.nucleus is not None and (own := self._nucleus(draw.nucleus)) is not None:
            self._rows.append((own, -np.inf))
        elif self._constrained and isinstance(mask, bytes):
            self._rows.append((self._mask(mask), draw.floor))
        elif draw.nucleus is not None:
            self._rows.append((ANY, draw.floor))
        self._logprobs.append(draw.logprob)

    def finish(self) -> Drawn:
        flips = [own for _, own in self._sets]
        draws = Draws(
            len(self._job.prompt) - 1,
            len(self._logprobs),
            self._vocab,
            self._job.options.steering,
            set_L=np.array([own for own, _ in self._rows], np.int32),
            floor_L=np.array([floor for _, floor in self._rows], np.float32),
            base_S=np.array([base for base, _ in self._sets], np.int32),
            end_S=np.cumsum([len(own) // 4 for own in flips], dtype=np.int32),
            flips_F=np.frombuffer(b"".join(flips), np.int32),
            bitmaps_BW=self._bases_BW[2:],
        )
        return Drawn(np.array(self._logprobs, np.float32), draws.pack())

    def _nucleus(self, bits_W: np.ndarray) -> int | None:
        """None if it is too large. The tokens at the edge of a large nucleus are unlikely, so its floor will do."""
        tokens_left = self._job.options.max_tokens - len(self._logprobs)
        room = min(self._nucleus_room, BURST * self._nucleus_room // tokens_left)
        own, cost = self._number(bits_W, 0, len(bits_W), room)
        self._nucleus_room -= cost
        return own

    def _mask(self, mask: bytes) -> int:
        size = self._bases_BW[0].nbytes
        bits_W = np.frombuffer(mask[:size].ljust(size, b"\0"), np.int32)
        nearest = int(np.bitwise_count((self._bases_BW ^ bits_W).view(np.uint32)).sum(1).argmin())
        # A mask that is unlike all before it is stored whole, since those after it will be much like it.
        own, cost = self._number(bits_W, nearest, len(bits_W) // 8, self._mask_room)
        self._mask_room -= cost
        return LOST if own is None else own

    def _number(self, bits_W: np.ndarray, base: int, most_flips: int, room: int) -> tuple[int | None, int]:
        """The set's number, or None if it does not fit, and the words that it has added."""
        flipped_W = self._bases_BW[base] ^ bits_W
        words = (flipped_W != 0).nonzero()[0]
        places = np.unpackbits(flipped_W[words].view(np.uint8), bitorder="little").view(bool)
        whole = (flips := int(np.count_nonzero(places))) > most_flips
        key = (len(self._bases_BW), b"") if whole else (base, _tokens(words, places.nonzero()[0]))
        if key in self._sets:
            return self._sets[key], 0
        if (cost := SET_WORDS + (len(bits_W) if whole else flips)) > room:
            return None, 0
        if whole:
            self._bases_BW = np.vstack([self._bases_BW, bits_W])
        return self._sets.setdefault(key, len(self._sets)), cost


def _tokens(words: np.ndarray, places: np.ndarray) -> bytes:
    """`places` count the bits of these words of a bitmap."""
    return np.asarray(32 * words[places >> 5] + (places & 31), np.int32).tobytes()
