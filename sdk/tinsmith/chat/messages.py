"""Normalizes messages and tools, as clients and files give them, into the one form that templates receive."""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..errors import BadRequestError
from ..protocol.wire import show

Message = dict[str, Any]
"""`role`, `content` as a string, and whichever other `MESSAGE_KEYS` it needs."""
Tool = dict[str, Any]
"""In OpenAI's form: `{"type": "function", "function": {"name": ..., "parameters": ...}}`."""

TRAINING_KEYS = frozenset({"weight", "part_weights", "reasoning_weight", "prefix"})
"""Message keys that control training. They are removed before a template sees the message."""
MESSAGE_KEYS = frozenset({"role", "content", "reasoning_content", "tool_calls", "tool_call_id", "name"} | TRAINING_KEYS)
THINK, END_THINK = "<think>", "</think>"

_ROLES = {role: role for role in ("system", "user", "assistant", "tool")}
_ROLES |= {"developer": "system", "function": "tool", "ipython": "tool"}
_ARGUMENTS = ("arguments", "parameters", "args", "input")
_REASONING = ("reasoning_content", "reasoning", "thinking")
_WEIGHTS = ("weight", "loss_weight", "loss", "train")
TEXT_PARTS = ("text", "input_text", "output_text")
_PARTS = (*TEXT_PARTS, "image", "image_url", "input_image", "audio", "input_audio")
_Parts = list[tuple[str, float]]
_SURROGATE = re.compile("[\ud800-\udfff]")


def read_messages(
    messages: object, field: str = "messages", knows_role: Callable[[str], bool] = lambda role: False
) -> list[Message]:
    """Normalize messages; doing so twice changes nothing. Unknown keys stay, since a template may read them."""
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise BadRequestError(f"{field} must be a list of dicts with role and content, not {show(messages)}")
    return [_message(message, f"{field}[{index}]", knows_role) for index, message in enumerate(messages)]


def read_tools(tools: object, field: str = "tools") -> list[Tool]:
    """From a list or its JSON text. A tool is a schema, with or without OpenAI's wrapper, or a Python function."""
    if not (tools := _decoded(tools, field) if tools else []):
        return []
    if not isinstance(tools, list | tuple):
        raise BadRequestError(f"{field} is {show(tools)}; it must be a list of tools")
    return [_tool(tool, f"{field}[{index}]") for index, tool in enumerate(tools)]


def as_text(message: Message) -> str:
    """All that a message says, for people, judges and reward functions."""
    functions = (json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ()))
    said = "\n".join(filter(None, [message["content"], *(f"<tool_call>\n{each}\n</tool_call>" for each in functions)]))
    reasoning = message.get("reasoning_content")
    return f"{THINK}\n{reasoning}\n{END_THINK}\n\n{said}" if reasoning else said


def whole_characters(text: str) -> str:
    """JSON can hold half of a surrogate pair, which tokenizers refuse."""
    return _SURROGATE.sub("\ufffd", text)


def require_characters(text: str, field: str) -> None:
    if not text.isascii() and _SURROGATE.search(text):
        raise BadRequestError(f"{field} holds half of a surrogate pair, which is no character")


def _message(value: object, field: str, knows_role: Callable[[str], bool]) -> Message:
    given = _fields(value, field, "a dict with role and content")
    if "role" not in given:
        raise BadRequestError(f"{field} is {show(value)}; it must be a dict with role and content")
    role = _ROLES.get(name := str(given.pop("role")), name)
    if name not in _ROLES and not knows_role(name):
        raise BadRequestError(f"{field}.role is {show(name)}; it must be one of {', '.join(_ROLES)}")
    # Fast path for plain messages, of which a large file has millions.
    if len(given) == 1 and type(given.get("content")) is str:
        return {"role": role, "content": given["content"]}

    weight, calls = _weight(given, field, 1), _calls(given, field)
    reasonings = [_text(given.pop(key), f"{field}.{key}") for key in _REASONING if key in given]
    if "content" not in given and role == "assistant" and (calls or reasonings or "refusal" in given):
        given["content"] = given.pop("refusal", "")
    parts, thoughts = _parts(given.pop("content", None), f"{field}.content", role, weight)
    message: Message = {"role": role, "content": "".join(text for text, _ in parts)}
    if reasoning := next(filter(None, reasonings), "\n".join(text for text, _ in thoughts)):
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = calls
    if role != "assistant" and (calls or reasoning):
        raise BadRequestError(f"{field} has {'tool calls' if calls else 'reasoning'}, but its role is {role}")

    if len(weights := {own for _, own in parts}) > 1:
        message["part_weights"] = [list(part) for part in parts]
    elif "part_weights" in given:
        message["part_weights"] = _part_weights(given.pop("part_weights"), message["content"], field)
    elif weights and not calls and not reasoning:
        [weight] = weights
    elif weights - {weight}:
        message["part_weights"] = [list(part) for part in parts]
    if weight != 1:
        message["weight"] = weight
    if (thinking := min((own for _, own in thoughts), default=weight)) != message.get("weight", 1) and thoughts:
        message["reasoning_weight"] = thinking
    if not _is_weight(given.get("reasoning_weight", 0)):
        raise BadRequestError(f"{field}.reasoning_weight is {show(given['reasoning_weight'])}; it must be at least 0")
    for key, kind, noun in [("name", str, "text"), ("tool_call_id", str, "text"), ("prefix", bool, "true or false")]:
        if not isinstance(given.get(key, kind()), kind):
            raise BadRequestError(f"{field}.{key} is {show(given[key])}; it must be {noun}")
    return message | {key: item for key, item in given.items() if key != "part_weights" and item != []}


def _fields(value: Any, field: str, wanted: str) -> dict[str, Any]:
    """`value` as a dict without its nulls. Also accepts the OpenAI client's own objects."""
    value = value.model_dump() if hasattr(value, "model_dump") else value
    if not isinstance(value, Mapping):
        raise BadRequestError(f"{field} is {show(value)}; it must be {wanted}")
    return {key: item for key, item in value.items() if item is not None}


def _text(value: object, field: str) -> str:
    if not isinstance(value, str):
        raise BadRequestError(f"{field} is {show(value)}; it must be text")
    return value


def _weight(given: dict[str, Any], field: str, default: float) -> float:
    """Pop the weight keys from `given`, and return the product of their values, or `default` if there are none."""
    found = {key: given.pop(key) for key in _WEIGHTS if key in given}
    for key, value in found.items():
        if not _is_weight(value):
            raise BadRequestError(f"{field}.{key} is {show(value)}; it must be true, false or a number of at least 0")
    return float(math.prod(found.values())) if found else default


def _is_weight(value: object) -> bool:
    return isinstance(value, int | float) and 0 <= value < 1e30


def _part_weights(value: Any, content: str, field: str) -> list[list[Any]]:
    try:
        if "".join(text for text, _ in value) == content and all(_is_weight(weight) for _, weight in value):
            return [list(part) for part in value]
    except (TypeError, ValueError):
        pass
    raise BadRequestError(f"{field}.part_weights does not fit the content; put weights on the content's parts")


def _parts(content: object, field: str, role: str, weight: float) -> tuple[_Parts, _Parts]:
    """Split `content` into its text parts and its reasoning parts, each with its weight."""
    listed = isinstance(content, list) and any(
        isinstance(each, Mapping) and each.get("type") in _PARTS for each in content
    )
    if role == "tool" and content is not None and not isinstance(content, str) and not listed:
        return [(json.dumps(content, ensure_ascii=False, default=str), weight)], []
    if not isinstance(content, list):
        return [(_text(content, field), weight)], []
    parts, thoughts = [], []
    for index, value in enumerate(content):
        where = f"{field}[{index}]"
        part = {"type": "text", "text": value} if isinstance(value, str) else _fields(value, where, "a part of text")
        if (kind := part.get("type", "text")) in TEXT_PARTS:
            parts.append((_text(part.get("text"), f"{where}.text"), _weight(part, where, weight)))
        elif kind in ("thinking", "reasoning"):
            thoughts.append((_text(part.get(kind, part.get("text")), f"{where}.{kind}"), _weight(part, where, weight)))
        else:
            raise BadRequestError(f"{where}.type is {show(kind)}; Tinsmith takes text only, and no images or audio")
    return parts, thoughts


def _calls(given: dict[str, Any], field: str) -> list[dict[str, Any]]:
    """Pop `tool_calls` and `function_call` from `given`, and return them as normalized calls."""
    listed = _decoded(given.pop("tool_calls", None) or [], f"{field}.tool_calls")
    if not isinstance(listed, list | tuple):
        raise BadRequestError(f"{field}.tool_calls is {show(listed)}; it must be a list of calls")
    calls = [read_call(call, f"{field}.tool_calls[{index}]") for index, call in enumerate(listed)]
    single = given.pop("function_call", None)
    return [*calls, read_call(single, f"{field}.function_call")] if single else calls


def read_call(value: object, field: str) -> dict[str, Any]:
    call = _fields(_decoded(value, field), field, "a call with a name and arguments")
    function = _fields(call.get("function", call), f"{field}.function", "a dict with name and arguments")
    key = next((key for key in _ARGUMENTS if key in function), None)
    if key is None and (unknown := function.keys() - {"name", "id", "type", "index"}):
        raise BadRequestError(f"{field} has {show(min(unknown))} and no arguments")
    arguments = _decoded(function.get(key or "") or {}, f"{field}.arguments")
    if not isinstance(arguments, Mapping):
        raise BadRequestError(f"{field}.arguments is {show(arguments)}; it must be a JSON object")
    identity = {"id": str(call["id"])} if "id" in call else {}
    return identity | {"type": "function", "function": {"name": _name(function, field), "arguments": dict(arguments)}}


def _tool(value: object, field: str) -> Tool:
    if callable(value):
        from transformers.utils.chat_template_utils import (
            DocstringParsingException,
            TypeHintParsingException,
            get_json_schema,
        )

        try:
            value = get_json_schema(value)
        except (DocstringParsingException, TypeHintParsingException) as error:
            raise BadRequestError(f"{field} gives no schema: {error}") from None
    tool = _fields(_decoded(value, field), field, "a function's schema")
    if "function" in tool and tool.get("type", "function") != "function":
        raise BadRequestError(f"{field}.type is {show(tool['type'])}; it must be 'function'")
    bare = {key: item for key, item in tool.items() if key != "type"}
    function = _fields(tool.get("function", bare), f"{field}.function", "a dict with name and parameters")
    _name(function, field)
    # Many templates fail on a tool that lacks one of these.
    function.setdefault("description", "")
    schema = function.pop("input_schema", None) or function.get("parameters") or {"type": "object", "properties": {}}
    function["parameters"] = _fields(_decoded(schema, f"{field}.parameters"), f"{field}.parameters", "a JSON schema")
    return {"type": "function", "function": function}


def _name(function: Mapping[str, Any], field: str) -> str:
    if not isinstance(name := function.get("name"), str) or not name.strip():
        raise BadRequestError(f"{field} has no name")
    return name


def _decoded(value: object, field: str) -> Any:
    """Logs hold JSON as text, and some have encoded it twice."""
    try:
        while isinstance(value, str):
            value = json.loads(value)
    except (ValueError, RecursionError) as error:
        raise BadRequestError(f"{field} is {show(value)}, which is not JSON ({error})") from None
    return value
