"""Writes a JSON schema, a regex or a grammar as the Lark grammar that llguidance is given."""

import json
import re

from llguidance import regex_to_lark

from .schemas import narrowed

NO_FORCING = '%llguidance {"no_forcing": true}'
"""Otherwise llguidance tokenizes fixed text itself, and fails where that gives a special token or normalizes it."""

_LANDMARK = re.compile(
    r"""
    (?P<schema> %json\s* )
    | \b(?P<option> stop | temperature ) \s*=
    # Comments, strings, regexes and special tokens are matched only to be skipped.
    | (?:\#|//).* | "(?:\\.|[^"\\])*" | /(?:\\.|[^/\\])+/ | <[^<>\s]+>
    """,
    re.VERBOSE,
)


def to_lark(kind: str, text: str) -> str:
    """`kind` is the field of `SamplingParams` that held the text. Raises `ValueError` for what cannot be enforced."""
    match kind:
        case "json_schema":
            lark = f"start: %json {narrowed(json.loads(text))}"
        case "regex":
            lark = f"start: /{regex_to_lark(text, 'dw')}/"
        case _:
            lark = _grammar(text)
    return f"{lark}\n{NO_FORCING}"


def _grammar(text: str) -> str:
    parts, copied, at = [], 0, 0
    while found := _LANDMARK.search(text, at):
        at = found.end()
        if found["option"]:
            raise ValueError(f"the rule option {found['option']}= is not supported")
        if found["schema"]:
            schema, end = json.JSONDecoder().raw_decode(text, at)
            # The schema keeps its number of lines, so that errors name the right ones.
            parts += [text[copied:at], "{", "\n" * text.count("\n", at, end), narrowed(schema).removeprefix("{")]
            copied = at = end
    return "".join(parts) + text[copied:]
