"""Runs a Jinja chat template, adapting messages to the form it expects and supplying the features it lacks."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property
from importlib.resources import files
from itertools import groupby
from typing import Any

from ..errors import BadRequestError
from ..protocol.wire import show, unpack_json
from ..v1.text_pb2 import ChatFormat
from . import probes
from .messages import TRAINING_KEYS, Message, Tool
from .probes import CALL, REPLY, SYSTEM, TOOLS, USER, turn

Runner = Callable[[str, dict[str, Any]], str]
"""Renders a template, given its source and its variables."""

_RESERVED = {
    *("messages", "tools", "add_generation_prompt", "chat_template", "conversations"),
    *("continue_final_message", "return_assistant_tokens_mask"),
}
_DESCRIBED_CALLS = {
    "<|tool_call|>": ["<|tool_call|>[", ", ", "]"],
    "<tool_call>": ["<tool_call>\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>"],
}
"""Granite 3 and SmolLM3 name these tags in their prompts, and expect this before, between and after their calls."""


class ChatRefusedError(BadRequestError):
    """The template failed on these messages, and may take others."""


def run_jinja(source: str, variables: dict[str, Any]) -> str:
    """Render in transformers' own sandbox, so that the text matches `apply_chat_template`. Does not import torch."""
    from jinja2 import TemplateSyntaxError
    from transformers.utils.chat_template_utils import render_jinja_template

    others = {name: value for name, value in variables.items() if name != "messages"}
    try:
        return str(render_jinja_template([variables["messages"]], chat_template=source, **others)[0][0])
    except TemplateSyntaxError as error:
        raise BadRequestError(f"the chat template is broken ({error})") from None
    except Exception as error:  # A template is a program, and can fail in any way.
        cause = str(error)[:500] or type(error).__name__
        raise ChatRefusedError(f"the chat template refuses the messages: {cause}") from None


def one_source(template: str | Mapping[str, str] | None) -> str | None:
    """Merge a tokenizer's named templates, one for chats with tools and one for the rest, into a single source."""
    if not isinstance(template, Mapping):
        return template or None
    if "default" not in template or "tool_use" not in template:
        return template.get("default")
    with_tools, default = (template[name].removesuffix("\n") for name in ("tool_use", "default"))
    return "{% if tools %}{{ '' }}" + with_tools + "{{ '' }}{% else %}{{ '' }}" + default + "{{ '' }}{% endif %}"


def remembered_template(chat_format: ChatFormat) -> str:
    """The format's template with its options built in as defaults, so that they apply in any program that runs it."""
    options = unpack_json(chat_format.options) or {}
    lines = (f"{{%- set {name} = {name} | default({value!r}) -%}}\n" for name, value in options.items())
    return _behind("".join(lines), chat_format.template)


def require_option_names(options: Mapping[str, Any]) -> None:
    if bad := [name for name in options if name in _RESERVED or not (name.isascii() and name.isidentifier())]:
        raise BadRequestError(f"{show(bad[0])} cannot be an option of a chat template")


class Template:
    def __init__(self, source: str, tokens: Mapping[str, str], options: Mapping[str, Any], run: Runner) -> None:
        """`tokens` are the tokenizer's special tokens by name, such as `bos_token`."""
        require_option_names(options)
        self.source, self.options = source, options
        self._variables, self._run = {**tokens, **options}, run

    def render(self, messages: Sequence[Message], tools: Sequence[Tool] = (), ask: bool = False) -> str:
        """With `ask`, the text ends in the generation prompt."""
        has_tools = bool(tools) or any(message["role"] == "tool" or "tool_calls" in message for message in messages)
        if any(message["role"] == "system" for message in messages[1:]) and not self._keeps_later_systems:
            messages = _with_one_system(messages)
        source = self.adapted(has_tools, has_system=messages[0]["role"] == "system")
        if has_tools:
            messages = [self._with_calls_fitted(message) for message in _linked(messages, not self._takes_any_id)]
        return self._render(source, messages, tools, ask)

    def attempt(self, messages: Sequence[Message], tools: Sequence[Tool] = (), ask: bool = False) -> str:
        """Like `render`, but empty if the template refuses the messages. For probes."""
        try:
            return self.render(messages, tools, ask)
        except ChatRefusedError:
            return ""

    def adapted(self, has_tools: bool, has_system: bool = True) -> str:
        """The source, prefixed with the preludes that such a chat needs. Preludes are Jinja, so they export too."""
        lacks_tools = has_tools and not self.knows_tools
        lacks_system = (has_system or lacks_tools) and not self._knows_system
        return _adapted(self.source, self._tools_prelude if lacks_tools else "", lacks_system, self._needs_parts)

    def reads(self, name: str) -> bool:
        return name in self._words

    def quotes(self, role: str) -> bool:
        """Whether the source has `role` as a string literal, which suggests that it handles that custom role."""
        return role.isidentifier() and (f"'{role}'" in self.source or f'"{role}"' in self.source)

    @property
    def knows_tools(self) -> bool:
        return self._arguments is not None

    @cached_property
    def _words(self) -> frozenset[str]:
        return frozenset(re.findall(r"\w+", self.source))

    @cached_property
    def _needs_parts(self) -> bool:
        def works(parts: bool) -> bool:
            source = _adapted(self.source, "", False, parts)
            return self._writes(source, [USER, REPLY], (), probes.QUESTION, probes.ANSWER)

        return not works(False) and works(True)

    @cached_property
    def _knows_system(self) -> bool:
        source = _adapted(self.source, "", False, self._needs_parts)
        return self._writes(source, [SYSTEM, USER], (), SYSTEM["content"])

    @cached_property
    def _keeps_later_systems(self) -> bool:
        later = turn("system", probes.FOLLOW_UP)
        chats = [SYSTEM, later, USER], [SYSTEM, USER, REPLY, later, USER]
        return all(self._writes(self.adapted(False), chat, (), SYSTEM["content"], later["content"]) for chat in chats)

    @cached_property
    def _takes_any_id(self) -> bool:
        """Mistral's older templates demand nine letters and digits."""
        call = CALL | {"tool_calls": [CALL["tool_calls"][0] | {"id": "call_1"}]}
        return self._arguments is not dict or self._writes(self.adapted(True), [USER, call], TOOLS)

    @cached_property
    def _drops_second_call(self) -> bool:
        chat = _linked([USER, probes.calling({}, {probes.KEY: probes.VALUE})])
        return self._arguments is dict and not self._writes(self.adapted(True), chat, TOOLS, probes.VALUE)

    @cached_property
    def _requires_system(self) -> bool:
        """Whether the template fails without a system message. If so, one is added to the probes."""
        return not self._writes(self.source, [dict(USER)], ()) and self._writes(self.source, [SYSTEM, USER], ())

    @cached_property
    def _arguments(self) -> type | None:
        """The type in which the template takes call arguments. None unless it writes tools, calls and results."""
        source, chat = self.adapted(False, False), _linked([USER, CALL, turn("tool", probes.RESULT)])
        for kind, messages in (dict, chat), (str, list(map(_with_text_arguments, chat))):
            if self._writes(source, messages, TOOLS, probes.DESCRIPTION, probes.VALUE, probes.RESULT):
                return kind
        return None

    @cached_property
    def _tools_prelude(self) -> str:
        """A template that lists tools and shows results keeps doing so, if its prompt says how to call one."""
        source, chat = self.adapted(False, False), [USER, REPLY, turn("tool", probes.RESULT)]
        for tag, marks in _DESCRIBED_CALLS.items():
            if self._writes(source, chat, TOOLS, probes.DESCRIPTION, probes.RESULT, tag):
                return f"{{%- set tinsmith_marks = {json.dumps(marks)} -%}}\n{_prelude('calls')}"
        return _prelude("tools")

    @cached_property
    def _takes_one_preamble(self) -> bool:
        """gpt-oss writes content before a call as reasoning, and refuses to have both."""
        both = CALL | {"content": probes.ANSWER, "reasoning_content": probes.REASONING}
        return self._arguments is dict and not self._writes(self.adapted(True), _linked([USER, both]), TOOLS)

    def _with_calls_fitted(self, message: Message) -> Message:
        if "tool_calls" not in message:
            return message
        if len(message["tool_calls"]) > 1 and self._drops_second_call:
            raise ChatRefusedError("the chat template loses all but the first of a turn's tool calls")
        if message["content"] and "reasoning_content" in message and self._takes_one_preamble:
            message = message | {
                "content": "",
                "reasoning_content": "{reasoning_content}\n\n{content}".format(**message),
            }
        return _with_text_arguments(message) if self._arguments is str else message

    def _writes(self, source: str, messages: Sequence[Message], tools: Sequence[Tool], *words: str) -> bool:
        try:
            text = self._render(source, messages, tools, False)
        except ChatRefusedError:
            return False
        return all(word in text for word in words)

    def _render(self, source: str, messages: Sequence[Message], tools: Sequence[Tool], ask: bool) -> str:
        if messages[0] is USER and self._requires_system:
            messages = [SYSTEM, *messages]
        given = {"messages": list(map(_shown, messages)), "tools": list(tools) or None, "add_generation_prompt": ask}
        return self._run(source, self._variables | given)


def in_openai_form(messages: Sequence[Message]) -> list[Message]:
    """Messages for an OpenAI-style endpoint, which needs call ids and arguments as text, and may refuse other keys."""
    keys = ("role", "content", "tool_calls", "tool_call_id", "name")
    return [{key: each[key] for key in keys if key in each} for each in map(_with_text_arguments, _linked(messages))]


def _shown(message: Message) -> Message:
    """The message as a template sees it: no training keys, and reasoning under all three names that templates use."""
    if len(message) == 2:
        return message
    shown = {key: value for key, value in message.items() if key not in TRAINING_KEYS}
    reasoning = shown.get("reasoning_content")
    return shown | {"thinking": reasoning, "reasoning": reasoning} if reasoning else shown


def _linked(messages: Sequence[Message], renumber: bool = False) -> list[Message]:
    """Every call gets an id, and every result the id and name of its call.

    Results are put in the order of their calls, since most templates show nothing else to pair them by.
    """
    linked, count = list[Message](), 0
    waiting: list[tuple[str | None, dict[str, Any]]] = []
    for is_result, run in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            results = list(run)
            for given_id, call in waiting:
                ids = [result.get("tool_call_id") if given_id else None for result in results]
                if (key := given_id if given_id in ids else None) in ids:
                    result = results.pop(ids.index(key))
                    linked.append({"name": call["function"]["name"]} | result | {"tool_call_id": call["id"]})
            linked += results
            continue
        for message in run:
            waiting = []
            for call in message.get("tool_calls", ()):
                own = {} if "id" in call and not renumber else {"id": f"call{count:05}"}
                waiting.append((call.get("id"), call | own))
                count += 1
            linked.append(message | {"tool_calls": [call for _, call in waiting]} if waiting else message)
    return linked


def _with_one_system(messages: Sequence[Message]) -> list[Message]:
    """Merge leading system messages into one. A later one becomes a user message, merged with an adjacent user turn."""
    kept: list[Message] = []
    joins = False
    for message in messages:
        is_system = message["role"] == "system"
        role = "user" if is_system and kept and kept[-1]["role"] != "system" else message["role"]
        if kept and kept[-1]["role"] == role and (is_system or joins):
            kept[-1] = kept[-1] | {"content": f"{kept[-1]['content']}\n\n{message['content']}"}
        else:
            kept.append(message | {"role": role})
        joins = is_system
    return kept


def _with_text_arguments(message: Message) -> Message:
    def encoded(function: dict[str, Any]) -> dict[str, Any]:
        return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}

    calls = [call | {"function": encoded(call["function"])} for call in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message


def _adapted(source: str, tools_prelude: str, system: bool, parts: bool) -> str:
    return _behind(tools_prelude + _prelude("system") * system + _prelude("parts") * parts, source)


def _behind(prelude: str, source: str) -> str:
    """The empty expression keeps the prelude from trimming the start of the source."""
    return prelude + "{{- '' }}" + source if prelude else source


@cache
def _prelude(name: str) -> str:
    return (files(__package__) / "preludes" / f"{name}.jinja").read_text(encoding="utf-8")
