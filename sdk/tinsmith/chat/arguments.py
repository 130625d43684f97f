"""Parses a tool call's arguments from the formats in which chat templates write them."""

import ast
import json
import re
from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from typing import Any

from .schemas import kinds_of

MALFORMED = (SyntaxError, ValueError, TypeError, RecursionError, MemoryError)

_JSON_WORDS = {"true": True, "false": False, "null": None}
_STRING_OR_KEY = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|([\w$.-]+)(?=\s*=)""", re.S)
_BARE = re.compile(r"(?<=[{,])\s*([^{}\[\],:]+?)\s*(?=:)|\bNone\b")


def python_arguments(parentheses: str, names: Sequence[str] = ()) -> dict[str, Any]:
    """Parse Python-style arguments. Only literals are read, and nothing is run. `names` name positional arguments."""

    def as_python(found: re.Match[str]) -> str:
        """Hex-encode a key, which may not be a Python identifier, and escape the line breaks in a string."""
        return f"_{found[1].encode().hex()}" if found[1] else found[0].replace("\n", "\\n")

    call = _JsonWords().visit(ast.parse("f" + _STRING_OR_KEY.sub(as_python, parentheses), mode="eval")).body
    if not isinstance(call, ast.Call) or len(call.args) > len(names) or not all(each.arg for each in call.keywords):
        raise ValueError("no plain call")
    named = {bytes.fromhex(str(each.arg)[1:]).decode(): each.value for each in call.keywords}
    nodes = dict(zip(names, call.args, strict=False)) | named
    return dict(json.loads(json.dumps({name: ast.literal_eval(node) for name, node in nodes.items()})))


def json_arguments(members: str) -> dict[str, Any]:
    return dict(json.loads(f"{{{members}}}"))


def quoted_arguments(quote: str, members: str) -> dict[str, Any]:
    """Like JSON, but with bare keys, and with a token in place of quotes, so that nothing is escaped."""

    def outside(text: str) -> str:
        return _BARE.sub(lambda found: json.dumps(found[1]) if found[1] else "null", text)

    pieces = enumerate(f"{{{members}}}".split(quote))
    return dict(json.loads("".join(json.dumps(piece) if at % 2 else outside(piece) for at, piece in pieces)))


def tagged_arguments(tag: str, members: str, schema: Mapping[str, Any]) -> dict[str, Any]:
    """Parse arguments written in tags. `tag` is a regex with the groups `key` and `value`.

    Values are not quoted, so only the schema tells the number 12 from the string "12".
    """
    if re.sub(tag, "", members, flags=re.S).strip():
        raise ValueError("text between the arguments")
    properties = schema.get("properties")
    properties = properties if isinstance(properties, Mapping) else {}
    pairs = ((found["key"], found["value"]) for found in re.finditer(tag, members, re.S))
    others = schema.get("additionalProperties")
    return {key: _typed(text, kinds_of(properties.get(key, others), schema)) for key, text in pairs}


def _typed(text: str, kinds: Set[str]) -> Any:
    if "null" in kinds and text in ("null", "None"):
        return None
    return text if "string" in kinds else _value(text)


def _value(text: str) -> Any:
    """Parse a value written as JSON or as a Python literal. Anything else stays text."""
    with suppress(*MALFORMED):
        return json.loads(text)
    with suppress(*MALFORMED):
        return json.loads(json.dumps(ast.literal_eval(text.strip())))
    return text


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_JSON_WORDS[node.id]) if node.id in _JSON_WORDS else node
