"""What `--data` may name: files, folders, globs, Hugging Face data sets, and in Python the rows themselves."""

import glob
import hashlib
import json
import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Set, Sized
from pathlib import Path
from typing import Any, Protocol

from ..extras import require_extra
from .files import DataError, open_file
from .formats import ARROW_ROWS, JSON, TABLES, Rows, arrow_rows, format_of, read_file

Data = Path | str | Iterable[Any]
"""A path or a data set's name, a list of those, a list of dicts, or a `datasets.Dataset`."""

FORMATS = (*JSON, *TABLES, ".parquet")
_DATA_SET = re.compile(r"(?P<path>(?:[A-Za-z]:[\\/])?[^:]+)(?::(?:(?P<name>[\w.-]+):)?(?P<split>[\w.+-]+(?:\[.*\])?))?")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_HELD_OUT = re.compile(r"(?<![a-z])(test|validation|valid|val|eval|dev)(?![a-z])")


class Source(Protocol):
    name: str
    is_portable: bool
    """Its rows hold no objects of the user's own classes."""

    def rows(self, known: Set[str], encoding: str | None) -> Rows: ...

    def share(self, rows: int) -> float | None:
        """The fraction of the source that has been read after this many rows, if that is known."""

    def digest(self) -> bytes:
        """A hash of the source's content. Call this after reading its rows."""


class Opened(list[Source]):
    """Sources that are read as they are, such as those whose rows a job has brought along."""


def open_sources(data: Data) -> list[Source]:
    if isinstance(data, Opened):
        return data
    if isinstance(data, str | os.PathLike):
        return _named(str(data))
    if isinstance(data, Mapping):
        raise DataError(f"the data is a mapping of {', '.join(map(str, data))}; give one split, or a list of rows")
    if isinstance(data, list | tuple) and data and all(isinstance(each, str | os.PathLike) for each in data):
        return [source for each in data for source in _named(str(each))]
    return [_InMemory("the data", data)]


def in_order(paths: Iterable[Path]) -> list[Path]:
    """The same order on every system. Windows' paths compare without case."""
    return sorted(paths, key=lambda path: path.parts)


class _File:
    def __init__(self, path: Path) -> None:
        self.name, self._path, self.is_portable = str(path), path, True

    def rows(self, known: Set[str], encoding: str | None) -> Rows:
        with open_file(self._path) as self._file:
            yield from read_file(self._path, self._file, known, encoding)

    def share(self, rows: int) -> float | None:
        return self._file.tell() / self._path.stat().st_size if self._path.is_file() else None

    def digest(self) -> bytes:
        if not self._path.is_file():  # A pipe has nothing left, and a named one would wait for a writer.
            return hashlib.sha256().digest()
        with self._path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()


class _InMemory:
    def __init__(self, name: str, rows: Any) -> None:
        self.name, self._rows, self._hash = name, rows, hashlib.sha256()
        self.is_portable = hasattr(rows, "with_format")  # Detects a `datasets.Dataset` without importing that library.

    def rows(self, known: Set[str], encoding: str | None) -> Rows:
        if self.is_portable:
            rows = arrow_rows(self.name, self._rows.with_format("arrow").iter(ARROW_ROWS), known)
        else:
            rows = ((f"{self.name}, row {number}", row) for number, row in enumerate(self._rows, 1))
        for where, row in rows:
            self._hash.update(json.dumps(row, skipkeys=True, default=_stable).encode())
            yield where, row

    def share(self, rows: int) -> float | None:
        return rows / len(self._rows) if isinstance(self._rows, Sized) else None

    def digest(self) -> bytes:
        return self._hash.digest()


def _stable(value: object) -> object:
    """A JSON form of `value` that is the same in every run, unlike an object's address or a set's order."""
    if isinstance(value, Set):
        return sorted(map(repr, value))
    return dict(value) if isinstance(value, Mapping) else re.sub(r" at 0x\w+", "", repr(value))


def _named(name: str) -> list[Source]:
    path = Path(name).expanduser()
    if (path / "state.json").is_file() and (path / "dataset_info.json").is_file():
        return [_data_set(name, "load_from_disk", dataset_path=str(path))]
    if path.is_dir():
        return [_File(each) for each in _shards(path)]
    if path.exists():
        return [_File(path)]
    if (named := _DATA_SET.fullmatch(name)) and _is_data_set(Path(named["path"])):
        return [_data_set(name, "load_dataset", **named.groupdict() | {"split": named["split"] or "train"})]
    if glob.escape(name) == name:
        return [_File(path)]
    if not (found := in_order(map(Path, glob.glob(str(path), recursive=True)))):  # noqa: PTH207
        raise DataError(f"no file matches {name}")
    return [_File(each) for each in found if not each.is_dir()] or [each for at in found for each in _named(str(at))]


def _is_data_set(path: Path) -> bool:
    """A mistyped path must not be sent to the hub, so OWNER/NAME counts only if there is no local folder OWNER."""
    is_name = _HUB_NAME.fullmatch(path.as_posix()) and format_of(path) not in (*FORMATS, ".txt")
    return path.is_dir() or bool(is_name and not path.parent.exists())


def _data_set(shown: str, function: str, /, **arguments: str | None) -> Source:
    require_extra("datasets", f"{shown} is no file, and reading it as a Hugging Face data set", ["datasets"])
    import datasets

    try:
        return _InMemory(shown, getattr(datasets, function)(**arguments))
    except Exception as error:  # The hub's client, Arrow and `datasets` share no error class.
        forms = "a data set is OWNER/NAME, OWNER/NAME:SPLIT or OWNER/NAME:CONFIG:SPLIT"
        raise DataError(f"{shown} is no file, and did not load as a data set: {error}\n({forms})") from None


def _shards(folder: Path) -> list[Path]:
    files = in_order(_visible(folder))
    if not (shards := [path for path in files if format_of(path) in FORMATS]):
        advice = f"for a saved DatasetDict, give one split's folder, such as {folder / 'train'}"
        raise DataError(f"{folder} has no file that ends in {', '.join(FORMATS)}; {advice}")
    held_out = [path for path in shards if _HELD_OUT.search(str(path.relative_to(folder)).lower())]
    if 0 < len(held_out) < len(shards):
        raise DataError(
            f"{folder} has {held_out[0].relative_to(folder)}, which looks held out; name the files, "
            f"as in --data '{folder}/**/train*' --eval-data {held_out[0]}"
        )
    if others := [str(path.relative_to(folder)) for path in sorted(set(files) - set(shards))]:
        more = f" and {len(others) - 5} more" if len(others) > 5 else ""
        logging.getLogger("tinsmith").warning("%s: these files are not read: %s%s", folder, ", ".join(others[:5]), more)
    return shards


def _visible(folder: Path) -> Iterator[Path]:
    """Tools keep their own files under names such as `.cache` and `_SUCCESS`."""
    try:
        own = [path for path in folder.iterdir() if not path.name.startswith((".", "_"))]
    except OSError as error:
        raise DataError(f"cannot read {folder}: {error.strerror}") from None
    for path in own:
        yield from _visible(path) if path.is_dir() else [path]
