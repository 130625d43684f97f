"""Texts with their vectors, searched exactly, and the file that keeps them."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from ..data.files import DataError, open_file
from ..systems.files import put_in_place
from .cache import embed_once
from .embedder import Embedder


@dataclass(frozen=True)
class Entry:
    """A passage, or a memory of an episode."""

    text: str
    opening: str | None = None
    """Of a memory's episode. A memory is found by its opening, and a passage by its text."""
    task: Mapping[str, Any] | None = None

    def gives_away(self, opening: str, task: Mapping[str, Any] | None) -> bool:
        """Whether this is a memory of the very same task, so that a score with it would measure only copying."""
        return self.opening == opening or (task is not None and self.task == task)


@dataclass(frozen=True)
class Index:
    embedder: Embedder
    digest: str
    """Of the entries and the embedder. It names the file, so a new index never overwrites one that is in use."""
    entries: Sequence[Entry] = field(repr=False, compare=False)
    vectors: np.ndarray = field(repr=False, compare=False)

    @classmethod
    def build(cls, embedder: Embedder, entries: Sequence[Entry]) -> "Index":
        openings = [entry.opening for entry in entries if entry.opening is not None]
        vectors = embed_once(embedder, openings or [entry.text for entry in entries], queries=bool(openings))
        digest = hashlib.sha256(repr(embedder).encode() + _packed(entries)).hexdigest()[:16]
        return cls(embedder, digest, entries, vectors)

    @classmethod
    def read(cls, folder: Path, embedder: Embedder, digest: str) -> "Index":
        with open_file(path := _path(folder, digest)) as file:
            try:
                stored = np.load(file)
                entries = [Entry(**entry) for entry in json.loads(stored["entries"].tobytes())]
                vectors, then = stored["vectors"], stored["probe"]
            except (BadZipFile, EOFError, ValueError, LookupError, TypeError):
                raise DataError(f"{path} is damaged, or was not written by tinsmith optimize") from None
        now = embedder.probe()
        if now.shape != then.shape or np.linalg.norm(now - then) > 0.02 * np.linalg.norm(then):
            raise DataError(f"{path} was embedded with another model than {embedder.model} is now")
        return cls(embedder, digest, entries, vectors)

    def write(self, folder: Path) -> None:
        if (path := _path(folder, self.digest)).exists():
            return
        path.parent.mkdir(exist_ok=True)
        with (draft := path.with_suffix(".partial")).open("wb") as file:
            entries = np.frombuffer(_packed(self.entries), np.uint8)
            np.savez(file, entries=entries, vectors=self.vectors, probe=self.embedder.probe())
            file.flush()
            os.fsync(file.fileno())
        put_in_place(draft, path)


@dataclass(frozen=True)
class Nearest:
    """An index, and how many of its entries a message gets."""

    index: Index
    count: int

    def fetch(self, message: str, task: Mapping[str, Any] | None = None) -> list[str]:
        """The nearest comes first."""
        index = self.index
        order = np.argsort(-index.embedder.similarities(message, index.vectors), kind="stable")
        allowed = (index.entries[at].text for at in order if not index.entries[at].gives_away(message, task))
        return list(islice(allowed, self.count))

    def as_json(self) -> dict[str, Any]:
        return {"count": self.count, "index": self.index.digest, "embedder": asdict(self.index.embedder)}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any], folder: Path) -> "Nearest":
        count, digest, embedder = fields["count"], fields["index"], Embedder(**fields["embedder"])
        texts = all(isinstance(each, str) for each in asdict(embedder).values())
        if type(count) is not int or count < 0 or not digest.isalnum() or not texts:
            raise ValueError("not an index")
        return cls(Index.read(folder, embedder, digest), count)


def _path(folder: Path, digest: str) -> Path:
    return folder / "indexes" / f"{digest}.npz"


def _packed(entries: Sequence[Entry]) -> bytes:
    return json.dumps([vars(entry) for entry in entries]).encode()
