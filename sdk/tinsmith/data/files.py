"""Reading a user's text files, and writing rows atomically."""

import codecs
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from ..errors import BadRequestError
from ..protocol.wire import show
from ..systems.files import put_in_place


class DataError(BadRequestError):
    """A file cannot be used. The message names the file, the line and the field."""


def open_file(path: Path) -> BinaryIO:
    try:
        return path.open("rb")
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from None


def read_text(path: Path, encoding: str | None = None) -> str:
    with open_file(path) as file:
        content = file.read()
    return "".join(decode(path, [content], encoding or json.detect_encoding(content))).removeprefix("\ufeff")


def decode(path: Path, chunks: Iterable[bytes], encoding: str) -> Iterator[str]:
    """Decode chunks of bytes into pieces of text, with every line ending turned into a line feed."""
    line, held = 1, ""
    try:
        for piece in codecs.iterdecode(chunks, encoding):
            text = held + piece
            end = len(text.rstrip("\r"))  # Hold back a trailing CR, whose LF may be in the next piece.
            text, held = _unix(text[:end]), text[end:]
            line += text.count("\n")
            yield text
    except UnicodeError as error:
        line += error.object.count(b"\n", 0, error.start) if isinstance(error, UnicodeDecodeError) else 0
        advice = "save it as UTF-8, or give --encoding, such as cp1252"
        raise DataError(f"{path}:{line}: the text is not {encoding}; {advice}") from None
    except LookupError:
        raise DataError(f"unknown encoding {show(encoding)}") from None
    yield _unix(held)


def _unix(text: str) -> str:
    return re.sub(r"\r\r?\n|\r", "\n", text) if "\r" in text else text


@contextmanager
def writing_rows(path: Path) -> Iterator[Callable[[Mapping[str, Any]], object]]:
    """As JSONL. If the work is cut short, the rows so far are in `NAME.partial`."""
    draft = path.with_name(f"{path.name}.partial")
    if path.exists() or (draft.exists() and draft.stat().st_size):
        raise DataError(f"{path if path.exists() else draft} exists; give a new file")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # A lone surrogate is then written as JSON escapes it.
        file = draft.open("w", encoding="utf-8", errors="backslashreplace", newline="\n", buffering=1)
    except OSError as error:
        raise DataError(f"cannot write {path}: {error.strerror}") from None
    with file:
        yield lambda row: print(json.dumps(row, ensure_ascii=False), file=file)
    put_in_place(draft, path)
