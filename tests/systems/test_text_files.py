"""On Windows, text has by default the legacy code page, and is written with a CR before each LF.

ruff's rule for encodings knows neither a path that was made with `/`, nor newlines.
"""

import ast
from pathlib import Path

SDK = Path(__file__).parents[2] / "sdk"


def needs(call):
    """The keywords that a call must have."""
    if not isinstance(call.func, ast.Attribute):
        return set()
    modes = [*call.args[:1], *(each.value for each in call.keywords if each.arg == "mode")]
    if call.func.attr in ("read_text", "write_text"):
        mode = call.func.attr[0]
    elif call.func.attr == "open" and all(isinstance(each, ast.Constant) for each in modes):
        mode = modes[0].value if modes else "r"
    else:
        return set()
    if "b" in mode or getattr(call.func.value, "id", "") == "tarfile":
        return set()
    return {"encoding"} if mode == "r" else {"encoding", "newline"}


def lacking(source):
    calls = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Call))
    return [call.lineno for call in calls if needs(call) - {each.arg for each in call.keywords}]


def test_the_sdk_names_the_encoding_and_the_newline_of_each_text_file():
    assert lacking("(a / b).read_text()\na.open('w', encoding=e)\na.open('rb')") == [1, 2]
    assert [f"{path}:{line}" for path in sorted(SDK.rglob("*.py")) for line in lacking(path.read_text())] == []
