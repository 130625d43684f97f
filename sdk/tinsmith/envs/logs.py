"""A logged request and its reply, from OpenAI's chat completions or Responses or Anthropic's API, as one chat."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from ..data import Record
from ..protocol.wire import show

REQUESTS, REPLIES = ("request", "body"), ("response", "reply", "completion")
COLUMNS = ("messages", "tools", "system", "input", "instructions", *REQUESTS, *REPLIES)
Logged = dict[str, Any]
"""A message in the form of chat completions, not yet checked."""


def logged_request(row: Record) -> Record:
    """The request's body: the row itself, or its column `request`."""
    if "messages" in row.fields or not (name := row.find(*REQUESTS)):
        return row
    if not isinstance(body := row.structure(name), dict):
        raise row.error(name, f"is {show(body)}; it must be a request's body")
    return Record(row.where, {key: value for key, value in body.items() if value is not None})


def logged_messages(row: Record) -> list[tuple[str, Logged]]:
    """The request's messages and then the reply, each with its place in the row."""
    request = logged_request(row)
    name = request.find("messages", "input") or "messages"
    if name == "input" and isinstance(text := request.fields[name], str) and not text.lstrip().startswith("[{"):
        given: Any = [{"role": "user", "content": text}]
    else:
        given = request.structure(name)
    items = list(objects(row, name, given))
    has_own = not items or items[0][1].get("role") == "system"
    if system := request.find("instructions") if has_own else request.find("system", "instructions"):
        items.insert(0, (system, {"role": "system", "content": request.fields[system]}))
    if column := row.find(*REPLIES):
        items += objects(row, column, _reply(row.fields[column]))

    chat: list[tuple[str, Logged]] = []
    is_anthropic = any(block.get("type") == "tool_use" for _, item in items for block in _blocks(item.get("content")))
    for field, item in items:
        for message in _translated(item):
            if is_anthropic and message.get("role") != "assistant":
                message["content"] = _paragraphs(message["content"])
            # Responses gives each of a reply's calls as an item of its own.
            if item.get("type") == "function_call" and chat and (last := chat[-1][1]).get("role") == "assistant":
                last["tool_calls"] = [*(last.get("tool_calls") or ()), *message["tool_calls"]]
            else:
                chat.append((field, message))
    return chat


def logged_tools(request: Record) -> Any:
    """Anthropic's and Responses' tools get the fields that serving gives them, in its order, which a prompt shows."""
    listed = request.structure("tools") if "tools" in request.fields else []
    return [tool if "function" in tool else _function(tool) for tool in _blocks(listed)] or listed


def _function(tool: Mapping[str, Any]) -> dict[str, Any]:
    given = {"parameters": tool.get("input_schema"), "examples": tool.get("input_examples"), **tool}
    return {name: given.get(name) for name in ("name", "description", "parameters", "strict", "examples")}


def objects(row: Record, field: str, value: object) -> Iterator[tuple[str, dict[str, Any]]]:
    if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
        raise row.error(field, f"is {show(value)}; it must be a list of objects")
    return ((f"{field}[{index}]", each) for index, each in enumerate(value))


def _reply(body: Any) -> Any:
    """The messages or items of a reply's body. An error has none."""
    try:
        body = json.loads(body) if isinstance(body, str) and body.lstrip().startswith("{") else body
        if isinstance(body, str):
            return [{"role": "assistant", "content": body}]
        if "choices" in body:
            return [{"role": "assistant"} | choice["message"] for choice in body["choices"][:1]]
        return [] if body.get("error") else body.get("output", [{"role": "assistant"} | body])
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return body


def _translated(item: Mapping[str, Any]) -> Iterator[Logged]:
    kind, content = item.get("type"), item.get("content")
    if kind == "function_call":
        yield {"role": "assistant", "tool_calls": [_call(item.get("call_id"), item.get("name"), item.get("arguments"))]}
    elif kind == "function_call_output":
        yield {"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")}
    elif kind != "reasoning":
        blocks = _blocks(content)
        uses, results = ([each for each in blocks if each.get("type") == own] for own in ("tool_use", "tool_result"))
        for result in results:
            text = _paragraphs(result.get("content")) or ""
            if result.get("is_error") and isinstance(text, str) and not text.startswith("Error"):
                text = f"Error: {text}"
            yield {"role": "tool", "tool_call_id": result.get("tool_use_id"), "content": text}
        unsaid = ("tool_use", "tool_result", "thinking", "redacted_thinking")
        if (said := [each for each in blocks if each.get("type") not in unsaid]) or not results:
            calls = [_call(use.get("id"), use.get("name"), use.get("input")) for use in uses]
            yield {**item, "content": said if blocks else content, "tool_calls": calls or item.get("tool_calls")}


def _blocks(content: object) -> list[dict[str, Any]]:
    return content if isinstance(content, list) and all(isinstance(each, dict) for each in content) else []


def _paragraphs(content: object) -> object:
    """Anthropic's blocks of text, joined as serving joins them. Other content stays as it is."""
    if (blocks := _blocks(content)) and all(block.get("type") == "text" for block in blocks):
        return "\n\n".join(str(block.get("text")) for block in blocks)
    return content


def _call(identity: object, name: object, arguments: object) -> dict[str, Any]:
    return {"id": identity, "function": {"name": name, "arguments": arguments}}
