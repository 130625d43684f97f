"""Translates a chat request into an order: its prompt, the reader of its replies, and the grammar that they obey."""

import json
from dataclasses import replace
from typing import Any

from tinsmith.chat import Message, Renderer, Tool, read_tools
from tinsmith.chat.constraints import Demand, reply_grammar
from tinsmith.chat.reading import ReplyReader
from tinsmith.errors import BadRequestError
from tinsmith.protocol.wire import pack_json, show
from tinsmith.v1.text_pb2 import ChatFormat

from ...core.text import Tokenizer
from ..failures import FieldError
from .bodies import ChatBody, NamedSchema, NamedTool, SomeTools
from .order import Chat, Order, Prompt

_SWITCH, _EFFORT = "enable_thinking", "reasoning_effort"
_SCHEMA_LEAD = "Give your answer as JSON that fits this schema:"


def chat_order(body: ChatBody, tokenizer: Tokenizer, remembered: ChatFormat) -> Order:
    if len({body.max_tokens, body.max_completion_tokens} - {None}) > 1:
        raise BadRequestError("max_tokens and max_completion_tokens differ; give one of them")
    if body.top_logprobs and not body.logprobs:
        raise BadRequestError("top_logprobs needs logprobs to be true")
    renderer, messages = _renderer(body, tokenizer, remembered), _messages(body)
    tokenizer.require_fit(sum(len(message["content"] or "") for message in messages))
    # For `tool_choice="none"`, hide the tools: that is the surest way to keep the model from calling them.
    tools = [] if body.tool_choice == "none" else read_tools([{"function": each.function} for each in body.tools or ()])
    prompt, reader = Prompt(renderer.prompt(messages, tools)), renderer.reader(messages, tools)
    return Order(
        body,
        tokenizer,
        [prompt],
        body.max_completion_tokens or body.max_tokens,
        top=(body.top_logprobs or 0) if body.logprobs else None,
        reader=reader if tools or body.skip_special_tokens is not False else None,
        end_tokens=renderer.end_tokens,
        grammar=_grammar(body, tools, reader),
        chat=Chat(renderer, messages, tools),
    )


def _messages(body: ChatBody) -> list[Message]:
    """The model sees the schema of its answer, since a program may say nowhere else what the fields mean.

    It stands in the system prompt, so that each turn's prompt extends the one before.
    """
    messages, form = [turn.as_message() for turn in body.messages], _format(body)
    if form is None or form.schema_ is None or body.show_schema is False:
        return messages
    own = messages.pop(0) if messages[0]["role"] in ("system", "developer") else {"role": "system", "content": ""}
    parts = own["content"], form.description, f"{_SCHEMA_LEAD}\n{json.dumps(form.schema_, ensure_ascii=False)}"
    return [own | {"content": "\n\n".join(filter(None, parts))}, *messages]


def _format(body: ChatBody) -> NamedSchema | None:
    """None for free text. It has no schema if any JSON object will do."""
    if (form := body.response_format) is None or form.type == "text":
        return None
    if form.type == "json_object":
        return NamedSchema.model_validate({})
    if form.json_schema is None:
        raise FieldError("'response_format.json_schema' is missing", "response_format.json_schema", "missing")
    return form.json_schema


def _renderer(body: ChatBody, tokenizer: Tokenizer, remembered: ChatFormat) -> Renderer:
    def with_options(options: dict[str, Any]) -> Renderer:
        given = ChatFormat(template=body.chat_template or "", options=pack_json(options, "chat_template_kwargs"))
        return tokenizer.chats.renderer(remembered, given)

    plain = with_options(options := body.chat_template_kwargs or {})
    return with_options(reasoning | options) if (reasoning := _reasoning_options(body, plain)) else plain


def _reasoning_options(body: ChatBody, renderer: Renderer) -> dict[str, Any]:
    """Templates have a switch, a level of effort, both or neither. Frameworks send an effort to any model, unasked."""
    effort, budget, has_switch = body.reasoning_effort, body.thinking_token_budget, renderer.reads(_SWITCH)
    if effort is None and budget is None:
        return {}
    is_on = effort != "none" and budget != 0
    options: dict[str, Any] = {_SWITCH: is_on} if has_switch else {}
    if effort and renderer.reads(_EFFORT) and (is_on or not has_switch):
        options[_EFFORT] = effort
    return options


def _grammar(body: ChatBody, tools: list[Tool], reader: ReplyReader) -> str | None:
    """None if every sample would do."""
    demand = replace(_demand_for_calls(body, tools), reasoning_tokens=_reasoning_tokens(body, reader))
    if form := _format(body):
        schema = {"type": "object"} if form.schema_ is None else form.schema_
        demand = replace(demand, schema=schema, strict=bool(form.strict))
    if demand == Demand(tools) and not any(tool["function"].get("strict") for tool in tools):
        return None
    return reply_grammar(reader, demand)


def _demand_for_calls(body: ChatBody, tools: list[Tool]) -> Demand:
    choice, one_call = body.tool_choice, bool(tools) and body.parallel_tool_calls is False
    if isinstance(choice, NamedTool):
        return Demand(_chosen([choice], tools), must_call=True, one_call=True)
    if isinstance(choice, SomeTools):
        return Demand(_chosen(choice.allowed_tools.tools, tools), choice.allowed_tools.mode == "required", one_call)
    if choice == "required" and not tools:
        raise FieldError("tool_choice forces a call, but there are no tools", "tool_choice", "invalid")
    return Demand(tools, choice == "required", one_call)


def _chosen(choices: list[NamedTool], tools: list[Tool]) -> list[Tool]:
    names = {each.function.name for each in choices}
    if unknown := names - {tool["function"]["name"] for tool in tools}:
        raise FieldError(f"tool_choice names {show(min(unknown))}, which is not in tools", "tool_choice", "invalid")
    return [tool for tool in tools if tool["function"]["name"] in names]


def _reasoning_tokens(body: ChatBody, reader: ReplyReader) -> int | None:
    """The limit that a grammar must enforce, because neither the prompt nor `max_tokens` does."""
    # Frameworks send that effort unasked, so it is not worth a grammar where the template has no reasoning.
    is_off = body.reasoning_effort == "none" and reader.grammar.markup.reasons
    budget = 0 if is_off else body.thinking_token_budget
    most = body.max_completion_tokens or body.max_tokens
    return None if budget is None or reader.closed or (most and budget >= most) else budget
