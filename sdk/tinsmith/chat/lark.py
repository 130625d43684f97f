"""Builds a grammar in llguidance's dialect of Lark.

Its lexer is greedy and never backs up. So free text is one terminal with the fixed text that ends it, and cannot
contain that text. A special token matches no terminal, and is named by its id.
"""

import json
import re
from typing import Any

from ..errors import BadRequestError
from .probes import MARKER
from .schemas import Schema
from .vocabulary import Vocabulary

MAX_CHARACTERS = 1 << 20
MAX_WORK = 8 << 20
"""Roughly in characters that are read or written. A few references in a schema can stand for far more."""
CHARACTERS_PER_TOKEN = 4
ANY = "/(?s:.*)/"
NOTHING = '""'

_LONG_COUNT = re.compile(r"\{(\d*,)?\d{3,},?\}")


class Lark:
    """Methods take and return expressions of the grammar."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._lines: list[str] = []
        self._names: dict[str, str] = {}
        self._count = self._size = self._work = 0

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def new_name(self) -> str:
        self._count += 1
        return f"r{self._count}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")
        self._size += len(self._lines[-1])
        if self._size > MAX_CHARACTERS:
            raise BadRequestError(f"the schemas make a grammar of over {MAX_CHARACTERS} characters")

    def spend(self, work: int) -> None:
        self._work += work
        if self._work > MAX_WORK:
            raise BadRequestError("the schemas are too large to make a grammar of")

    def rule(self, *alternatives: str) -> str:
        return self._named(" | ".join(each.strip() or NOTHING for each in alternatives), is_terminal=False)

    def optional(self, expression: str) -> str:
        return f"({expression})?" if expression.strip() else ""

    def text(self, text: str) -> str:
        """Matches fixed text, with its markers as the single tokens that the model writes."""
        return " ".join(f"<[{each}]>" if isinstance(each, int) else quote(each) for each in self._split(text))

    def json(self, schema: Schema, **options: Any) -> str:
        return self.rule(f"%json {json.dumps({**schema, 'x-guidance': options})}")

    def terminal(self, regex: str) -> str:
        return self._named(regex, is_terminal=True)

    def until(self, regex: str, closer: str, max_tokens: int | None = None) -> str:
        """Matches text that fits `regex` and does not spell the closer's first marker, and then the closer."""
        start = next((each for each in self._split(closer)[:1] if isinstance(each, str)), "")
        if max_tokens is not None and start:  # llguidance would cut off the closer too, so characters are counted.
            regex, max_tokens = f"({regex}) & /(?s:.{{0,{CHARACTERS_PER_TOKEN * max_tokens}}})/", None
        marker = first_marker(closer)
        # A negation, a long count and a suffix together exhaust the lexer.
        lacking = _without_start(marker) if start and _LONG_COUNT.search(regex) else without(quote(marker))
        text = self.terminal(f"(({regex}) & {lacking}) {quote(start)}")
        if max_tokens is not None:
            self.define(f"{(name := self.new_name())}[max_tokens={max_tokens}]", text)
            text = name
        return f"{text} {self.text(closer[len(start) :])}"

    def _named(self, body: str, is_terminal: bool) -> str:
        self.spend(len(body))
        if (key := f"{is_terminal}{body}") not in self._names:
            self._names[key] = self.new_name().upper() if is_terminal else self.new_name()
            self.define(self._names[key], body)
        return self._names[key]

    def _split(self, text: str) -> list[str | int]:
        """Splits at the added tokens that llguidance takes for special."""
        added, special = self._vocabulary.added, self._vocabulary.special
        markers = self._vocabulary.markers(text)
        ids = {added[each]: each for each in markers if each in special or re.fullmatch("<.*>", added[each])}
        longest_first = "|".join(map(re.escape, sorted(ids, key=len, reverse=True)))
        return [ids.get(piece, piece) for piece in (re.split(f"({longest_first})", text) if ids else [text]) if piece]


def quote(text: str) -> str:
    return json.dumps(text)


def without(regex: str) -> str:
    return f"~({ANY} {regex} {ANY})"


def _without_start(marker: str) -> str:
    """Text without the marker's first two characters in a row."""
    first, *second = (f"\\x{{{ord(character):x}}}" for character in marker[:2])
    return f"/([^{first}]|{first}+[^{first}{second[0]}])*/" if second else f"/[^{first}]*/"


def first_marker(text: str) -> str:
    """What identifies a piece of markup: its first tag, or else all of it."""
    return found[0] if (found := MARKER.search(text)) else text.strip() or text
