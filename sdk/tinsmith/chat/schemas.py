"""Reads JSON schemas, for templates whose arguments are not JSON."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

Schema = Mapping[str, Any]

MAX_DEPTH = 8
MAX_BRANCHES = 64
"""A few references can describe millions of branches."""

_KINDS: dict[type, str] = {str: "string", type(None): "null"}


def kinds_of(schema: object, root: Schema) -> set[str]:
    """The JSON types that a schema names, which is all that a reader needs. Without a schema, a value is a string."""
    return {kind for branch in islice(_loose_branches(schema, root, MAX_DEPTH), MAX_BRANCHES) for kind in branch}


def listed_values(schema: Schema) -> list[Any] | None:
    """The values of `const` or `enum`."""
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None


def named_types(schema: Schema) -> list[Any]:
    kinds = schema.get("type", [])
    return kinds if isinstance(kinds, list) else [kinds]


def resolve(reference: str, root: Schema) -> Any:
    target: Any = root
    for step in reference.split("/")[1:]:
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, Mapping) else None
    return target


def _loose_branches(schema: object, root: Schema, depth: int) -> Iterator[list[str]]:
    if not isinstance(schema, Mapping) or not depth:
        yield ["string"]
    elif isinstance(reference := schema.get("$ref"), str):
        yield from _loose_branches(resolve(reference, root), root, depth - 1)
    elif "type" in schema:  # Logs have Python's names too.
        yield ["string" if str(kind).lower().startswith("str") else str(kind) for kind in named_types(schema)]
    elif isinstance(choices := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"), list):
        for choice in choices:
            yield from _loose_branches(choice, root, depth - 1)
    else:
        yield [_KINDS.get(type(value), "other") for value in listed_values(schema) or ()]
