"""Writes a JSON schema, a regex or a grammar as the Lark grammar that llguidance is given."""

import json
import re
from typing import Any

from llguidance import regex_to_lark

WHITESPACE = r" |\n[ \t]{0,20}"
"""What may stand between two tokens of JSON: enough to indent, and too little to loop on."""
NO_FORCING = '%llguidance {"no_forcing": true}'
"""Otherwise llguidance tokenizes fixed text itself, and fails where that gives a special token or normalizes it."""
EXACT_INTEGERS = 1 << 53

_SCHEMA_MAPS = {"properties", "patternProperties", "$defs", "definitions"}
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
            lark = f"start: %json {_schema(json.loads(text))}"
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
            parts += [text[copied:at], "{", "\n" * text.count("\n", at, end), _schema(schema).removeprefix("{")]
            copied = at = end
    return "".join(parts) + text[copied:]


def _schema(schema: Any) -> str:
    if not isinstance(schema, dict) or not isinstance(options := schema.setdefault("x-guidance", {}), dict):
        raise ValueError("a JSON schema must be an object, and so must its x-guidance")
    if "whitespace_flexible" not in options:
        options.setdefault("whitespace_pattern", WHITESPACE)
    _make_strict(schema)
    return json.dumps(schema)


def _make_strict(schema: Any) -> None:
    """Close the gaps through which llguidance would enforce less than a schema says."""
    if isinstance(schema, list):
        for each in schema:
            _make_strict(each)
    elif isinstance(schema, dict):
        schema.pop("$schema", None)  # Under an older draft, the keywords of newer ones would be ignored.
        for keyword, value in schema.items():
            if keyword in ("const", "enum"):
                json.loads(json.dumps(value), parse_int=_require_exact)
            elif keyword in _SCHEMA_MAPS and isinstance(value, dict):
                _make_strict(list(value.values()))
            elif keyword not in ("default", "examples"):
                _make_strict(value)


def _require_exact(digits: str) -> None:
    if abs(int(digits)) > EXACT_INTEGERS:
        raise ValueError(f"const or enum has {digits}, and integers beyond 2^53 would be rounded")
