"""A user's documents, and the passages that they are cut into."""

import glob
import json
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..chat.messages import whole_characters
from ..data import DataError, read_records
from ..data.files import read_text
from ..data.formats import format_of
from ..data.records import Columns, ignored
from ..data.sources import FORMATS, in_order
from ..data.tables import normalise
from .embedder import Embedder

MARKDOWN = (".md", ".markdown", ".mdx")
TEXT = (*MARKDOWN, ".txt", ".text", ".rst", ".adoc")
COLUMNS = ("title", "text", "body", "content", "name", "description", "question", "answer")
"""A table's header is the first line that has one of these."""
_FRONT_MATTER = re.compile(r"\A---\n(\w[\w-]*:.*?\n)---\n", re.S)


@dataclass(frozen=True)
class Section:
    """A text file, a row, or what stands under one heading in Markdown. No passage spans two sections."""

    title: str
    text: str


def read_corpus(
    names: Sequence[str], columns: Columns | None = None, encoding: str | None = None, skip: Path | None = None
) -> list[Section]:
    """Each name is a file, a folder, a glob or a Hugging Face data set. Files under the folder `skip` are not read."""
    sections, tables = list[Section](), list[str]()
    for name in names:
        paths = _files(name, skip)
        tables += [name] if paths is None else [str(path) for path in paths if format_of(path) in FORMATS]
        for path in (path for path in paths or () if format_of(path) not in FORMATS):
            sections += _sections(path, read_text(path, encoding))
    sections += _rows(tables, columns, encoding) if tables else ()
    if not (sections := [section for section in sections if section.text.strip()]) and names:
        raise DataError(f"there is no text in {', '.join(names)}")
    return sections


def passages_of(sections: Sequence[Section], embedder: Embedder, tokens: int) -> list[str]:
    """Each passage begins with its section's title, which often is all that says what the passage is about."""
    tokens, passages = min(tokens, embedder.room()), list[str]()
    for section in sections:
        title = embedder.cut(section.title, tokens // 2)[:1]
        left = tokens - embedder.count("\n".join([*title, ""]))
        passages += ["\n".join([*title, piece]) for piece in embedder.cut(section.text, left)]
    return list(dict.fromkeys(passages))


def _files(name: str, skip: Path | None) -> list[Path] | None:
    """None if the name is left to the reader of rows, as a data set or a mistake."""
    path = Path(name).expanduser()
    if (path / "dataset_info.json").is_file():
        return None
    if path.exists() and not path.is_dir():
        return [path]
    pattern = f"{glob.escape(str(path))}/**" if path.is_dir() else str(path)
    if not (found := list(map(Path, glob.glob(pattern, recursive=True)))):  # noqa: PTH207
        return None
    kept = (each for each in found if each.is_file() and not (skip and skip.resolve() in each.resolve().parents))
    files = in_order(kept)
    if not path.is_dir():
        return files
    read = [each for each in files if each.suffix.lower() in TEXT or format_of(each) in FORMATS]
    if others := [str(each.relative_to(path)) for each in sorted({*files} - {*read})]:
        more = f" and {len(others) - 5} more" if len(others) > 5 else ""
        logging.getLogger("tinsmith").warning("%s: these files are not read: %s%s", path, ", ".join(others[:5]), more)
    return read


def _sections(path: Path, text: str) -> Iterator[Section]:
    if "\0" in text or text.startswith("%PDF-"):
        raise DataError(f"{path} is not text; convert it to text or Markdown")
    if path.suffix.lower() not in MARKDOWN:
        yield Section("", text)
        return
    from markdown_it import MarkdownIt

    # Front matter's closing dashes would underline it as a heading.
    text = _FRONT_MATTER.sub(r"\1\n", text)
    lines, tokens = text.split("\n"), MarkdownIt().parse(text)
    titles, start, level = dict[str, str](), 0, ""
    for at, token in enumerate(tokens):
        if token.type == "heading_open" and token.level == 0 and token.map:
            yield _section(titles, lines[start : token.map[0]], is_leaf=token.tag <= level)
            start, level = token.map[1], token.tag
            titles = {tag: title for tag, title in titles.items() if tag < level} | {level: tokens[at + 1].content}
    yield _section(titles, lines[start:], is_leaf=True)


def _section(titles: dict[str, str], lines: Sequence[str], is_leaf: bool) -> Section:
    """A heading with nothing under it may be a fact itself, and so becomes text."""
    title, text = " > ".join(filter(None, titles.values())), "\n".join(lines)
    return Section("", title) if is_leaf and not text.strip() else Section(title, text)


def _rows(names: Sequence[str], columns: Columns | None, encoding: str | None) -> Iterator[Section]:
    """Every field is kept, under its name."""
    known = {*COLUMNS, *map(normalise, columns or ())}
    for record in read_records(names, known, columns, encoding):
        fields = {name: _text(value) for name, value in record.without(ignored(columns)).fields.items()}
        title = fields.pop("title", "") if len(fields) > 1 else ""
        yield Section(title, "\n".join(text if name == "text" else f"{name}: {text}" for name, text in fields.items()))


def _text(value: object) -> str:
    is_nested = isinstance(value, list | dict)
    return whole_characters(json.dumps(value, ensure_ascii=False, default=str) if is_nested else str(value))
