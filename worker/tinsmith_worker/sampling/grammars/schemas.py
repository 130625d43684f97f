"""Narrows a JSON schema wherever llguidance would allow more than the schema does."""

import itertools
import json
import math
from typing import Any

from tinsmith.protocol.schemas import ANY_TEXT_FORMATS, UUID_FORMATS, is_irregular

WHITESPACE = r" |\n[ \t]{0,20}"
"""What may stand between two tokens of JSON: enough to indent, and too little to loop on."""
EXACT = 1 << 53
"""llguidance holds numbers as floats, which round integers beyond this."""

_SCHEMA_MAPS = {"properties", "patternProperties", "$defs", "definitions"}
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
"""The side of the range that each one closes."""
_LEAP_YEAR = r"[1-9]\d(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00"
_DATE = rf"([1-9]\d{{3}}-((0[^2]|1\d)-\d\d|02-([01]\d|2[0-8]))|({_LEAP_YEAR})-02-29)"
_CLOCK = r"\d\d:\d\d:[0-5]"
_CALENDAR = {"date": f"^{_DATE}", "time": f"^{_CLOCK}", "date-time": f"^{_DATE}.{_CLOCK}"}
"""llguidance's formats have a year 0, a 29 February in every year and a leap second in every minute."""
_PYDANTIC_FORMATS = {
    **dict.fromkeys(ANY_TEXT_FORMATS, ""),
    **{name: f"^{regex}$" for name, regex in UUID_FORMATS.items()},
}
"""llguidance does not know these, so each is replaced by its pattern, which is empty if any string will do."""
_SAY_NOTHING = {"uniqueItems": False, "propertyNames": {"type": "string"}}
"""Zod writes the second for every record."""


def narrowed(schema: Any) -> str:
    """As JSON on one line. It changes `schema`, and raises `ValueError` for what cannot be enforced."""
    if not isinstance(schema, dict) or not isinstance(options := schema.setdefault("x-guidance", {}), dict):
        raise ValueError("a JSON schema must be an object, and so must its x-guidance")
    if "whitespace_flexible" not in options:
        options.setdefault("whitespace_pattern", WHITESPACE)
    _narrow(schema, bool(options.get("lenient")))
    return json.dumps(schema)


def _narrow(schema: Any, lenient: bool) -> None:
    if isinstance(schema, list):
        for each in schema:
            _narrow(each, lenient)
    elif isinstance(schema, dict):
        for keyword, value in schema.items():
            if keyword in ("const", "enum"):
                json.loads(json.dumps(value), parse_int=lambda digits: _require_exact("const or enum", int(digits)))
            elif keyword in _SCHEMA_MAPS and isinstance(value, dict):
                _narrow(list(value.values()), lenient)
            elif keyword not in ("default", "examples"):
                _narrow(value, lenient)
        schema.pop("$schema", None)  # Under an older draft, the keywords of newer ones would be ignored.
        _narrow_bounds(schema)
        _narrow_format(schema)
        for keyword, value in _SAY_NOTHING.items():
            if schema.get(keyword) == value:
                del schema[keyword]
        if lenient and is_irregular(str(schema.get("pattern"))):  # llguidance skips keywords, but never a pattern.
            del schema["pattern"]


def _narrow_format(schema: dict[str, Any]) -> None:
    if (name := str(schema.get("format"))) in _PYDANTIC_FORMATS:
        del schema["format"]
    if (pattern := _CALENDAR.get(name) or _PYDANTIC_FORMATS.get(name)) and isinstance(schema.get("allOf", []), list):
        schema.setdefault("allOf", []).append({"pattern": pattern})


def _narrow_bounds(schema: dict[str, Any]) -> None:
    bounds = {keyword: side for keyword, side in _BOUNDS.items() if type(schema.get(keyword)) in (int, float)}
    for keyword, side in bounds.items():
        schema[keyword] = side * min(side * schema[keyword], EXACT)
        _require_exact(keyword, schema[keyword])
    # In a range such as (0, 0.5], whose ends have the same whole part, llguidance allows that whole number.
    for inner, outer in itertools.permutations(bounds, 2):
        whole, end = schema[inner], schema[outer]
        if inner.startswith("exclusive") and whole == math.trunc(end) and (whole - end) * bounds[inner] > 0:
            schema[inner] += (end - whole) * 1e-6


def _require_exact(keyword: str, number: float) -> None:
    if abs(number) > EXACT:
        raise ValueError(f"{keyword} has {number}, and integers beyond 2^53 would be rounded")
