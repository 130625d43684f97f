"""A chat template for llama.cpp, whose own Jinja engine has fewer functions and other variables than transformers'."""

import json
from contextlib import suppress
from typing import Any

from ..chat import Renderer
from ..chat.probes import REPLY, SYSTEM, USER
from ..errors import BadRequestError

_CALLER = (
    "({{'role': turn.role, 'content': {0}, 'reasoning_content': turn.reasoning_content}} "
    "if turn.reasoning_content else {{'role': turn.role, 'content': {0}}})"
)
_PORTABLE = {
    "{%- set rest = turn.items() | rejectattr(0, 'eq', 'tool_calls') | list -%}": "",
    "dict(rest, content=said.lines | join('\\n'))": _CALLER.format("said.lines | join('\\n')"),
    "dict(rest, content=text ~ '\\n' ~ calls if text else calls)": _CALLER.format(
        "(text ~ '\\n' ~ calls if text else calls)"
    ),
    "[dict(turn, content=content)]": "[{'role': turn.role, 'content': content}]",
    "[dict(messages[0], role='user')]": "[{'role': 'user', 'content': messages[0].content}]",
    "[dict(messages[1], content=messages[0].content ~ '\\n\\n' ~ messages[1].content)]": (
        "[{'role': 'user', 'content': messages[0].content ~ '\\n\\n' ~ messages[1].content}]"
    ),
    "{%- set tinsmith_tools = namespace(turns=[], system='') -%}": (
        "{%- set tinsmith_tools = namespace(turns=[], system='', listed=[]) -%}\n"
        "{%- for tool in tools or [] -%}\n"
        "    {%- set tinsmith_tools.listed = tinsmith_tools.listed + [tool.function | tojson] -%}\n"
        "{%- endfor -%}"
    ),
    "<tools>\\n' ~ tools | map(attribute='function') | map('tojson')": "<tools>\\n' ~ tinsmith_tools.listed",
    # The server would not start, since it first tries the template on a chat of several turns.
    "raise_exception('a conversation with earlier replies needs a chat template')": "message.content ~ eos_token",
}
"""What Tinsmith writes into a checkpoint's template, and the same in a form that llama.cpp runs."""
_EMPTY_SYSTEM = (
    "{%- set messages = messages if messages[0].role == 'system' "
    "else [{'role': 'system', 'content': ''}] + messages -%}"
)
_GIVEN: dict[str, Any] = {"enable_thinking": True, "date_string": "01 Jan 2000", "datetime": "Jan 01 2000"}
"""llama.cpp sets these by itself, over the template's defaults and the run's options."""


def sample_prompt(renderer: Renderer) -> str:
    """A prompt with every marker of a plain chat in it."""
    for chat in [USER, REPLY, USER], [SYSTEM, USER, REPLY, USER]:
        with suppress(BadRequestError):
            return renderer.prompt_text(chat)
    return renderer.prompt_text([USER])


def for_llama_cpp(renderer: Renderer, lead: str) -> str:
    """The renderer's template, which first writes `lead`."""
    source = own = renderer.chat_format().template or ""
    for expression, portable in _PORTABLE.items():
        source = source.replace(expression, portable)
    # llama.cpp defines only bos_token and eos_token, and the file's EOS need not be the tokenizer's.
    fixed = {name: json.dumps(text, ensure_ascii=False) for name, text in renderer.vocabulary.named.items()}
    for name, value in _GIVEN.items():
        if sample_prompt(Renderer(renderer.tokenizer, own, **{name: value})) != sample_prompt(renderer):
            fixed[name] = "tinsmith_undefined"
    lines = [f"{{%- set {name} = {value} -%}}\n" for name, value in fixed.items() if renderer.reads(name)]
    try:
        renderer.prompt_text([USER])
    except BadRequestError:  # The server would crash, since it first tries the template without a system prompt.
        lines.append(_EMPTY_SYSTEM)
    return "".join(lines) + f"{{{{- '{lead}' }}}}" + source if lines or lead else source
