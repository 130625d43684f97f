"""A job's files: how the client packs them into one stream, and how the service's side reads them back.

Rows travel as they came out of their file, with their places and the file's hash. So the service needs no reader for
the user's format, and still has the same order, held-out split, fingerprint and messages.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Set
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any

from ...data import Data, DataError, read_records, votes
from ...data.examples import COLUMNS
from ...data.files import read_text
from ...data.formats import Rows
from ...data.sources import Opened, Source, open_sources
from ...envs import Briefing
from ...errors import BadRequestError
from ...protocol.wire import printable, unpack_json
from ...v1 import jobs_pb2 as pb
from ..parts import Config
from . import allowed
from .allowed import ROWS, VOTES

MOST_BYTES = 1000
"""Of a binary cell, such as an image. No recipe of a job can use more."""
STEM_CHARACTERS = 50
_OPAQUE = "\0opaque"


class Packer:
    def __init__(self, stream: IO[bytes]) -> None:
        self.stream, self.files = stream, list[pb.JobFile]()

    def add_rows(self, setting: str, data: Data, config: Config) -> None:
        sources = Opened(_Copied(source, setting, self) for source in open_sources(data))
        read_records(sources, COLUMNS, config.columns, config.encoding)

    def add_text(self, setting: str, path: Path) -> None:
        if setting == "skill":
            _require_self_contained(path, path.name)
            Briefing.read(path)
        with self.adding(setting, path.name):
            self.stream.write(read_text(path).encode())

    def add_votes(self, path: Path) -> None:
        with self.adding(VOTES, path.name):
            if path.exists() and path.stat().st_size:
                votes.read_votes(path)
                self.stream.writelines(_line(record.fields) for record in read_records(path, votes.COLUMNS))

    @contextmanager
    def adding(self, setting: str, name: str) -> Iterator[pb.JobFile]:
        file, start = pb.JobFile(setting=setting, name=printable(name)[-100:]), self.stream.tell()
        yield file
        file.size_bytes = self.stream.tell() - start
        self.files.append(file)


def unpack(request: pb.CreateJobRequest, stream: Path, folder: Path) -> Config:
    """A job's config, if it is allowed. Its texts and its `out` are in `folder`, whatever names the tenant gave."""
    allowed.check(request)
    settings: dict[str, Any] = unpack_json(request.settings)
    start = 0
    for number, file in enumerate(request.files):
        source, start = _Packed(file, stream, start), start + file.size_bytes
        if file.setting in ROWS:
            settings.setdefault(file.setting, Opened()).append(source)
            continue
        suffix = ".jsonl" if file.setting == VOTES else ".json" * file.name.lower().endswith(".json")
        stem = re.sub(r"\W", "-", PurePosixPath(file.name).stem)[:STEM_CHARACTERS]  # For the run's record.
        with (path := folder / f"{file.setting}-{number}-{stem}{suffix}").open("wb") as copy:
            copy.writelines(source.lines())
        if file.setting == "skill":
            _require_self_contained(path, file.name)
        if file.setting == VOTES:
            settings["evaluator"] = f"raters:{path}"
        else:
            settings[file.setting] = (*settings.get("document", ()), path) if file.setting == "document" else path
    return allowed.config_class(request.recipe)(**settings, out=folder / "out")


class _Copied:
    """A source whose rows are packed as they are read."""

    def __init__(self, source: Source, setting: str, packer: Packer) -> None:
        self._source, self._setting, self._packer = source, setting, packer
        self.name, self.is_portable, self.share = source.name, source.is_portable, source.share

    def rows(self, known: Set[str], encoding: str | None) -> Rows:
        with self._packer.adding(self._setting, self.name) as self._file:
            for where, row in self._source.rows(known, encoding):
                yield where, row
                try:
                    self._packer.stream.write(_line([where, row]))
                except (TypeError, ValueError, RecursionError) as error:
                    raise DataError(f"{where}: the row cannot be sent: {error}") from None
            self._file.sha256 = self._source.digest().hex()

    def digest(self) -> bytes:
        return bytes.fromhex(self._file.sha256)


class _Packed:
    """One file in the stream, as a source."""

    is_portable = True

    def __init__(self, file: pb.JobFile, stream: Path, start: int) -> None:
        self.name, self._file, self._stream, self._start = file.name or file.setting, file, stream, start
        self._hash = hashlib.sha256()

    def lines(self) -> Iterator[bytes]:
        with self._stream.open("rb") as stream:
            end = stream.seek(self._start) + self._file.size_bytes
            while line := stream.readline(end - stream.tell()):
                yield line

    def rows(self, known: Set[str], encoding: str | None) -> Rows:
        self._hash = hashlib.sha256()
        for number, line in enumerate(self.lines(), 1):
            self._hash.update(line)
            try:
                value = json.loads(line, object_hook=_restored) if line.strip() else {}
            except (ValueError, RecursionError) as error:
                raise DataError(f"{self.name}:{number}: this row is not JSON: {error}") from None
            match value:
                case [str(where), row]:
                    yield where, row
                case _:
                    yield f"{self.name}:{number}", value

    def share(self, rows: int) -> None:
        return None

    def digest(self) -> bytes:
        return bytes.fromhex(self._file.sha256) or self._hash.digest()


def _line(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False, default=_stand_in).encode(errors="backslashreplace") + b"\n"


def _stand_in(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    return {_OPAQUE: str(value[:MOST_BYTES] if isinstance(value, bytes) else value)}


def _restored(value: dict[str, Any]) -> object:
    return _Opaque(value[_OPAQUE]) if isinstance(value.get(_OPAQUE), str) else value


@dataclass(frozen=True)
class _Opaque:
    """A value that JSON lacks, such as a date. Like that value, it is not text, and it prints the same."""

    text: str

    def __repr__(self) -> str:
        return self.text


def _require_self_contained(skill: Path, name: str) -> None:
    """A briefing's passages and memories name index files and an embedding model, which reading it would open."""
    text, fields = read_text(skill), None
    with suppress(ValueError, RecursionError):  # Reading the briefing reports that.
        fields = json.loads(text) if skill.suffix.lower() == ".json" else None
    if isinstance(fields, dict) and fields.keys() - {*Briefing().as_json()}:
        raise BadRequestError(
            f"a job cannot take {name}, since its passages or memories need files and a model of yours"
        )
