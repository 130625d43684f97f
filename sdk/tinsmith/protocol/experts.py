"""The experts that a sampler sent consecutive tokens to, as one record among a datum's `draws`.

A record names its model and holds its tokens. It applies only to that model, and only as far as a datum has the same
tokens behind the same context. So a teacher's samples can train a student, and a reply can follow another prompt.
Journals store records, so the layout can change only with a new `MARK`.

Axes: T tokens, L layers with experts, K the experts of one token.
"""

import math
import zlib
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

MARK = 0x31505845
_HEADER_WORDS = 8
"""The mark, a checksum of all that follows, `first`, `context`, the three sizes, and the bytes of one expert."""
_FIRST = 2
_REQUEST_BYTES, _RECORD_BYTES = 128 << 20, 24 << 20
_DTYPES: dict[int, np.dtype] = {1: np.dtype("u1"), 2: np.dtype("<i2")}


@dataclass(frozen=True)
class ExpertRecord:
    first: int
    """The position of its first token."""
    context: int
    """A checksum of the model's name and of the tokens before."""
    tokens_T: np.ndarray
    experts_TLK: np.ndarray

    @classmethod
    def of(cls, model: str, tokens: np.ndarray, first: int, experts_TLK: np.ndarray) -> "ExpertRecord":
        """`tokens` is the whole sequence."""
        context = _checksum(tokens[:first], zlib.crc32(model.encode()))
        return cls(first, context, tokens[first : first + len(experts_TLK)], experts_TLK)

    @property
    def end(self) -> int:
        return self.first + len(self.tokens_T)

    def after(self, position: int) -> "ExpertRecord":
        """Without the tokens before `position`."""
        gone = min(max(position, self.first), self.end) - self.first
        context = _checksum(self.tokens_T[:gone], self.context)
        return ExpertRecord(self.first + gone, context, self.tokens_T[gone:], self.experts_TLK[gone:])

    def pack(self) -> np.ndarray:
        header = np.array([self.first, self.context, *self.experts_TLK.shape, self.experts_TLK.itemsize], "<u4")
        padding = bytes(-self.experts_TLK.nbytes % 4)
        body = b"".join([header.tobytes(), self.tokens_T.astype("<i4").tobytes(), self.experts_TLK.tobytes(), padding])
        return np.frombuffer(np.array([MARK, zlib.crc32(body)], "<u4").tobytes() + body, "<i4")


def most_tokens(samples: int, token_bytes: int) -> int:
    """How many tokens each record of a request may cover, so that a response fits the API and a datum a message."""
    return min(_RECORD_BYTES, _REQUEST_BYTES // samples) // (4 + token_bytes)


def record_words(tokens: int, token_bytes: int) -> int:
    return _HEADER_WORDS + tokens + -(-tokens * token_bytes // 4)


def split_prompt(words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A datum's draws as the record of its first prompt, if they begin with one, and the rest."""
    rest = words[_leading_words(words) :]
    is_prompt = _leading_words(rest) and words[_FIRST] == 0 < rest[_FIRST]
    return (words[: len(words) - len(rest)], rest) if is_prompt else (words[:0], words)


def split_off(words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One sample's draws as its records of experts, which come first, and the rest."""
    rest = words
    while size := _leading_words(rest):
        rest = rest[size:]
    return words[: len(words) - len(rest)], rest


def read_record(words: np.ndarray) -> tuple[ExpertRecord, np.ndarray]:
    """The record that these int32 words begin with, and the words after it. Raises a `ValueError` if it is damaged."""
    if 0 < (size := _leading_words(words)) <= len(words):
        _, checksum, first, context, *shape, item_bytes = words[:_HEADER_WORDS].view("<u4").tolist()
        if item_bytes in _DTYPES and all(shape) and zlib.crc32(words[2:size].tobytes()) == checksum:
            tokens_T, experts = np.split(words[_HEADER_WORDS:size], shape[:1])
            experts_TLK = experts.view(_DTYPES[item_bytes])[: math.prod(shape)].reshape(shape)
            return ExpertRecord(first, context, tokens_T, experts_TLK), words[size:]
    raise ValueError("its record of experts is damaged or cut short")


def after(words: np.ndarray, position: int) -> np.ndarray:
    """A prompt's record without the tokens before `position`, which an earlier turn has recorded."""
    record = read_record(words.astype(np.int32))[0].after(position)
    return record.pack() if len(record.tokens_T) else np.empty(0, np.int32)


def applicable(model: str, tokens: np.ndarray, records: Iterable[ExpertRecord]) -> dict[int, np.ndarray]:
    """The experts that the records have for a datum's tokens, by first position. Of two records, the earlier counts."""
    found, end, context = {}, 0, zlib.crc32(model.encode())
    for record in records:
        if record.end <= end:
            continue
        record = record.after(end)
        if record.context != _checksum(tokens[end : record.first], context):
            break  # The records that follow have the same history.
        own = tokens[record.first : record.end]
        if count := int(np.append(own == record.tokens_T[: len(own)], False).argmin()):
            found[record.first] = record.experts_TLK[:count]
        end, context = record.first + count, _checksum(own[:count], record.context)
    return found


def _leading_words(words: np.ndarray) -> int:
    """The size of the record that these words begin with, by its header alone, or 0 if they begin with none."""
    if len(words) < _HEADER_WORDS or words[0] != MARK:
        return 0
    tokens, layers, per_token, item_bytes = words[4:_HEADER_WORDS].astype(np.uint32).tolist()
    return record_words(tokens, layers * per_token * item_bytes)


def _checksum(tokens: np.ndarray, before: int) -> int:
    return zlib.crc32(tokens.astype("<i4").tobytes(), before)
