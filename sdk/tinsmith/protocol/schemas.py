"""What the writer of a reply's grammar and the worker that compiles it must both know of JSON schemas."""

import re

_UUID = "[0-9a-f]{8}-[0-9a-f]{4}-VERSION[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}"
UUID_FORMATS = {f"uuid{version}": _UUID.replace("VERSION", version) for version in "1345678"}
"""Pydantic's own formats for UUIDs, each with the regex for its whole text."""
ANY_TEXT_FORMATS = ("binary", "password", "path")
"""Pydantic's own formats that any string fits."""

_ESCAPE_OR_LOOK = re.compile(r"\\.|\(\?<?[=!]")


def is_irregular(pattern: str) -> bool:
    """Whether it has look-around, a word boundary or a backreference, which llguidance refuses."""
    return any(each[0] == "(" or each[1] in "bBk123456789" for each in _ESCAPE_OR_LOOK.findall(pattern))
