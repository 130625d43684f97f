"""Telling runs apart whose names are long and nearly alike."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby, zip_longest
from typing import NamedTuple

from tinsmith.v1.runs_pb2 import Run

from .formats import run_name

SHORT, CONTEXT, MIN_GAP, ID_END = 40, 2, 6, 6
_WORD = re.compile(r"[^-_/\s]{1,12}[-_/\s]?|.", re.S)


class Piece(NamedTuple):
    text: str
    telling: bool


def pieces(runs: Sequence[Run]) -> list[list[Piece]]:
    """Each run's name, divided into the words around those where it parts from another name, and the rest."""
    names = [_WORD.findall(run_name(run)) for run in runs]
    return [list(_pieces(words, names)) for words in names]


def short_names(runs: Sequence[Run]) -> list[str]:
    """A label for each run. No two are equal, and a long name keeps only its telling pieces."""
    labels = [
        name if len(name := run_name(run)) <= SHORT else "".join(map(_abridged, own))
        for run, own in zip(runs, pieces(runs), strict=True)
    ]
    return [
        label if labels.count(label) == 1 else f"{label} · {_id_end(run)}"
        for run, label in zip(runs, labels, strict=True)
    ]


def _id_end(run: Run) -> str:
    """The runs of different sessions have ids that end alike, as in `:train:0`."""
    unique, colon, rest = run.id.partition(":")
    return unique[-ID_END:] + colon + rest


def _abridged(piece: Piece) -> str:
    return piece.text if piece.telling or len(piece.text) < MIN_GAP else "…"


def _pieces(words: list[str], names: Sequence[list[str]]) -> Iterator[Piece]:
    partings = {_parting(words, other) for other in names if other != words} or {0, len(words) - 1}
    kept = {place for parting in partings for place in range(parting - CONTEXT, parting + CONTEXT)}
    for telling, group in groupby(enumerate(words), lambda word: word[0] in kept):
        yield Piece("".join(word for _, word in group), telling)


def _parting(words: list[str], other: list[str]) -> int:
    return next(place for place, (own, theirs) in enumerate(zip_longest(words, other)) if own != theirs)
