"""Rows that know where they came from."""

import json
import os
import pickle
import re
import sys
import threading
from bisect import bisect_right
from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from ..protocol.wire import show
from .files import DataError
from .lazy import Lazy
from .tables import normalise

Columns = Mapping[str, str | None]
"""Maps Tinsmith's column names to the file's, or to a path like `reward_model.ground_truth`. None ignores a column."""
_START = attrgetter("start")
_SURROGATE = re.compile("[\ud800-\udfff]")
_SEEKING = threading.Lock()


@dataclass(slots=True)
class Record:
    where: str
    """Such as `chats.jsonl:12`."""
    fields: Mapping[str, Any]
    """By normalised name. Empty cells and nulls are left out."""
    empty: Collection[str] = ()
    """The columns that are empty in this row but filled in others."""

    def error(self, field: str, problem: str) -> DataError:
        return DataError(f"{self.where}: {field} {problem}")

    def find(self, *names: str) -> str | None:
        """The first of these fields that the row has."""
        return next(filter(self.fields.__contains__, names), None)

    def choose(self, *names: str) -> str | None:
        """Like `find`, but an empty field counts too, so that a later name is not read in its place."""
        for name in names:
            if name in self.fields or name in self.empty:
                return name
        return None

    def without(self, names: Set[str]) -> "Record":
        if not names:
            return self
        fields = {name: value for name, value in self.fields.items() if name not in names}
        return Record(self.where, fields, set(self.empty) - names)

    def require(self, name: str) -> Any:
        if name not in self.fields:
            raise self.error(name, f"is missing or empty; the row has {', '.join(self.fields)}")
        return self.fields[name]

    def text(self, name: str) -> str:
        return self.as_text(self.require(name), name)

    def as_text(self, value: object, field: str) -> str:
        """A number is text too, since a table does not tell the two apart."""
        if type(value) not in (str, int, float):
            raise self.error(field, f"is {show(value)}; it must be text")
        if has_surrogate(text := str(value)):
            raise self.error(field, "holds half of a surrogate pair, which is no character")
        return text.replace("\r\n", "\n") if "\r" in text else text

    def structure(self, name: str) -> Any:
        """A list may have been written into a cell as JSON."""
        value = self.require(name)
        try:
            return json.loads(value) if isinstance(value, str) else value
        except (ValueError, RecursionError) as error:
            raise self.error(name, f"is {show(value)}; it must be a list, in a table as JSON ({error})") from None


@dataclass(frozen=True)
class Part:
    """One file's or data set's share of the rows. Each has its own columns."""

    start: int
    digest: bytes
    mapping: dict[str, str]
    """The entries of `Columns` whose column this source has."""
    seen: Set[str]
    """The source's own column names."""
    names: frozenset[str]
    """The names, after mapping, of the columns that some row fills."""
    replaced: Set[str]
    """The source's columns that are hidden because `mapping` gave their names to other columns."""


@dataclass(frozen=True, eq=False)
class Records(Lazy[Record]):
    """Rows copied into a temporary file, which any thread may read. Later changes to their source have no effect."""

    name: str
    file: int
    ends: Sequence[int]
    """Where in the file each row ends, after a first 0."""
    parts: list[Part]
    is_portable: bool
    """Whether another process can unpickle the rows. It cannot if they hold objects of the user's own classes."""

    def __len__(self) -> int:
        return len(self.ends) - 1

    def part_of(self, index: int) -> Part:
        return self.parts[bisect_right(self.parts, index, key=_START) - 1]

    def at(self, index: int) -> Record:
        start = self.ends[index]
        where, fields, empty = pickle.loads(_read_at(self.file, self.ends[index + 1] - start, start))
        if (part := self.part_of(index)).mapping:
            mapped = {ours: fields[theirs] for ours, theirs in part.mapping.items() if theirs in fields}
            gone = {*part.mapping, *part.mapping.values()}
            fields = {name: value for name, value in fields.items() if name not in gone} | mapped
            empty = {*empty, *part.mapping} - fields.keys()
        return Record(where, fields, part.names.intersection(empty) if empty else ())


def _read_at(file: int, size: int, start: int) -> bytes:
    if sys.platform != "win32":
        return os.pread(file, size, start)
    with _SEEKING:
        os.lseek(file, start, os.SEEK_SET)
        return os.read(file, size)


def ignored(columns: Columns | None) -> set[str]:
    return {normalise(name) for name, theirs in (columns or {}).items() if not theirs}


def has_surrogate(text: str) -> bool:
    return not text.isascii() and bool(_SURROGATE.search(text))
