"""From an agent's logs to the tasks of a replay."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from ..chat import Message, Tool, read_tools
from ..chat.calls import WORD
from ..chat.messages import TEXT_PARTS
from ..data import DataError, Record
from ..data.files import read_text
from ..errors import BadRequestError
from ..protocol.wire import show
from .calls import call_text
from .logs import logged_messages, logged_request, logged_tools, objects
from .tasks import SPLITS, Split

FORMAT = 2
_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
_MEDIA_PARTS = ("image", "image_url", "input_image", "input_audio", "input_file")
_ROLES = {"developer": "system", "function": "tool"} | {own: own for own in ("system", "user", "assistant", "tool")}


@dataclass
class LoggedCall:
    name: str
    arguments: dict[str, Any]
    result: str | None = None


@dataclass(frozen=True)
class LoggedTask:
    request: str
    """A user's turn, after all that came before it."""
    calls: list[LoggedCall]
    messages: list[Message] = field(default_factory=list)
    """The same as the agent sent it. Format 1 has none, and is played in text."""
    toolset: int | None = None
    """Which of the recording's the agent sent, if any."""


@dataclass(frozen=True)
class Recording:
    tools: list[dict[str, Any]]
    """All of them, in MCP's form."""
    tasks: dict[Split, list[LoggedTask]]
    toolsets: list[list[Tool]] = field(default_factory=list)

    @property
    def has_chats(self) -> bool:
        return any(task.messages for tasks in self.tasks.values() for task in tasks[:1])

    def tools_of(self, task: LoggedTask) -> list[Tool]:
        return read_tools(self.tools) if task.toolset is None else self.toolsets[task.toolset]

    def as_json(self) -> dict[str, Any]:
        return {"format": FORMAT, **asdict(self)}

    @classmethod
    def read(cls, path: Path) -> "Recording":
        text = read_text(path)
        try:
            saved = json.loads(text)
            if (version := saved["format"]) in range(1, FORMAT + 1):
                tasks = {split: list(map(_task, saved["tasks"][split])) for split in SPLITS}
                return cls(list(saved["tools"]), tasks, list(saved.get("toolsets", ())))
        except (ValueError, LookupError, TypeError, RecursionError):
            raise DataError(f"{path} is damaged, or was not written by tinsmith env from-traces") from None
        raise DataError(f"{path} has format {show(version)}, and this release reads up to {FORMAT}")


def record(records: Iterable[Record], held_out_share: float) -> tuple[Recording, int]:
    """Returns the recording, and the number of conversations that call no tool.

    Conversations with the same first request go into the same split.
    """
    toolsets: dict[str, int] = {}
    alike: dict[str, dict[str, list[LoggedTask]]] = {}
    for row in records:
        declared = _declared(logged_request(row))
        toolset = toolsets.setdefault(json.dumps(declared), len(toolsets)) if declared else None
        first, tasks = _conversation(row)
        own = alike.setdefault(hashlib.sha256(" ".join(first.casefold().split()).encode()).hexdigest(), {})
        for task in tasks:
            _merge(own.setdefault(task.request, []), replace(task, toolset=toolset))
    groups = [[task for same in alike[key].values() for task in same] for key in sorted(alike) if alike[key]]
    if len(groups) < len(SPLITS):
        raise DataError(f"{len(groups)} different conversations call a tool; three splits need at least 3")
    size, offered = max(int(len(groups) * held_out_share), 1), list(map(json.loads, toolsets))
    parts = zip(SPLITS, [groups[2 * size :], groups[:size], groups[size : 2 * size]], strict=True)
    calls = [call for group in groups for task in group for call in task.calls]
    tools = {tool["function"]["name"]: _for_mcp(tool["function"]) for toolset in offered for tool in toolset}
    tools |= {name: _guessed(name, calls) for name in {call.name for call in calls} - tools.keys()}
    splits = {split: [task for group in part for task in group] for split, part in parts}
    return Recording([tools[name] for name in sorted(tools)], splits, offered), len(alike) - len(groups)


def _merge(tasks: list[LoggedTask], new: LoggedTask) -> None:
    """A log with a row for each call has a task several times, cut short. The longest is kept."""
    if not any(_begins(new, task) for task in tasks):
        tasks[:] = [*(task for task in tasks if not _begins(task, new)), new]


def _begins(short: LoggedTask, long: LoggedTask) -> bool:
    pairs = zip(short.calls, long.calls, strict=False)
    return len(short.calls) <= len(long.calls) and all(
        one in (other, replace(other, result=None)) for one, other in pairs
    )


def _task(saved: Mapping[str, Any]) -> LoggedTask:
    if not saved["calls"]:
        raise ValueError("no calls")
    return LoggedTask(**{**saved, "calls": [LoggedCall(**call) for call in saved["calls"]]})


def _conversation(row: Record) -> tuple[str, list[LoggedTask]]:
    """The conversation's first request, and a task for each user turn that led to tool calls."""
    tasks, so_far, requests, chat = list[LoggedTask](), list[str](), list[str](), list[Message]()
    waiting: list[tuple[object, LoggedCall]] = []
    for where, logged in logged_messages(row):
        if not (role := _ROLES.get(str(logged.get("role")).strip().lower())):
            raise row.error(f"{where}.role", f"is {show(logged.get('role'))}; give system, user, assistant or tool")
        text = _content(row, where, logged.get("content"))
        kept = {key: logged[key] for key in ("name", "tool_call_id") if isinstance(logged.get(key), str)}
        chat.append(message := {"role": role, "content": text, **kept})
        if role == "tool":
            key = logged.get("tool_call_id")
            if not (answered := next((each for each in waiting if key is None or each[0] in (key, None)), None)):
                raise row.error(where, "is the result of no call before it")
            waiting = [each for each in waiting if each is not answered]
            answered[1].result = text
        if text:
            so_far.append(f"{role.capitalize()}: {text}")
        if role == "user":
            requests.append(text)
            tasks.append(LoggedTask("\n".join(so_far) if len(so_far) > 1 else text, [], list(chat)))
        for place, made in objects(row, f"{where}.tool_calls", logged.get("tool_calls") or []):
            if not tasks:
                raise row.error(place, "comes before any turn of the user")
            tasks[-1].calls.append(call := _call(row, place, made.get("function") or made))
            waiting.append((made.get("id"), call))
            so_far.append(f"Assistant: {call_text(call.name, call.arguments)}")
            sent = {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            message.setdefault("tool_calls", []).append(sent | ({"id": str(made["id"])} if made.get("id") else {}))
    return "".join(requests[:1]), [task for task in tasks if task.calls]


def _content(row: Record, where: str, content: object) -> str:
    kinds = [isinstance(each, dict) and each.get("type") for each in content] if isinstance(content, list) else [None]
    if media := [kind for kind in kinds if kind in _MEDIA_PARTS]:
        raise row.error(f"{where}.content", f"has a part of the type {show(media[0])}; Tinsmith takes text only")
    if isinstance(content, list) and all(kind in TEXT_PARTS for kind in kinds):
        content = "".join(str(part.get("text")) for part in content)
    text = json.dumps(content, ensure_ascii=False) if isinstance(content, dict | list | bool) else content
    return "" if text is None else row.as_text(text, f"{where}.content")


def _call(row: Record, where: str, logged: Any) -> LoggedCall:
    try:
        name, arguments = logged["name"], logged.get("arguments") or {}
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if isinstance(name, str) and re.fullmatch(WORD, name) and isinstance(arguments, dict):
            row.as_text(json.dumps([name, arguments], ensure_ascii=False), where)
            return LoggedCall(name, arguments)
    except (json.JSONDecodeError, LookupError, TypeError, RecursionError):
        pass
    raise row.error(where, f"is {show(logged)}; it needs a plain name, and arguments that are a JSON object")


def _declared(request: Record) -> list[Tool]:
    listed = logged_tools(request)
    try:
        tools = read_tools(listed)
    except BadRequestError as error:
        raise DataError(f"{request.where}: {error.message}") from None
    request.as_text(json.dumps(tools, ensure_ascii=False, default=str), "tools")
    return tools


def _for_mcp(function: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "name": function["name"],
        "description": str(function["description"]),
        "input_schema": function["parameters"],
    }


def _guessed(name: str, calls: Sequence[LoggedCall]) -> dict[str, Any]:
    seen = [call.arguments for call in calls if call.name == name]
    properties = {key: {"type": _TYPES.get(type(value), "null")} for each in seen for key, value in each.items()}
    required = [key for key in properties if all(key in each for each in seen)]
    schema = {"type": "object", "properties": properties, "required": required}
    return {"name": name, "description": "", "input_schema": schema}
