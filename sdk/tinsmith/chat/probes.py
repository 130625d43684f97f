"""Probe chats of placeholder words. Rendering them shows what a template supports and how it marks each part."""

import re
from typing import Any

from .messages import Message, Tool

QUESTION, FOLLOW_UP = "TinsmithQuestion", "TinsmithFollowUp"
ANSWER, REASONING, RESULT = "TinsmithAnswer", "TinsmithReasoning", "TinsmithResult"
NAME, DESCRIPTION, KEY, VALUE = "TinsmithName", "TinsmithDescription", "TinsmithKey", "TinsmithValue"
NUMBER = 7_654_321

MARKER = re.compile(r"<[^<>\n]*>|\[/?[A-Z_]+\]")
_ATOM = re.compile(rf"{MARKER.pattern}|\w+|.", re.S)


def turn(role: str, content: str, **more: Any) -> Message:
    return {"role": role, "content": content, **more}


def calling(*arguments: dict[str, Any], **more: Any) -> Message:
    calls = [{"type": "function", "function": {"name": NAME, "arguments": each}} for each in arguments]
    return turn("assistant", "", tool_calls=calls) | more


SYSTEM, USER = turn("system", "TinsmithSystem"), turn("user", QUESTION)
REPLY, CALL = turn("assistant", ANSWER), calling({KEY: VALUE})
_PARAMETERS = {"type": "object", "properties": {KEY: {"type": "string", "description": ""}}, "required": [KEY]}
TOOLS: list[Tool] = [
    {"type": "function", "function": {"name": NAME, "description": DESCRIPTION, "parameters": _PARAMETERS}}
]


def atoms(text: str) -> list[str]:
    """Split into markers, words and single characters. Texts are compared atom by atom, so no marker is cut in two."""
    return _ATOM.findall(text)


def common_start(*texts: str) -> str:
    return "".join(_shared([atoms(text) for text in texts]))


def common_end(*texts: str) -> str:
    return "".join(_shared([atoms(text)[::-1] for text in texts])[::-1])


def loosely(text: str) -> str:
    """A pattern for the text with any spacing, since models do not keep to the template's."""
    return r"\s*".join(re.escape(atom) for atom in atoms(text) if not atom.isspace())


def _shared(lists: list[list[str]]) -> list[str]:
    differing = (at for at, column in enumerate(zip(*lists, strict=False)) if len(set(column)) > 1)
    return lists[0][: next(differing, min(map(len, lists)))]
