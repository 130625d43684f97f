"""The body of a request to the Responses API, and the chat that it stands for."""

from itertools import pairwise
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from ....core.text.chats import MAX_MESSAGES
from ..bodies import (
    MAX_PARTS,
    MAX_TOOLS,
    TEXT_ONLY,
    ChatBody,
    Harmless,
    Int32,
    NamedSchema,
    Schema,
    Strict,
    ToolChoice,
    chat_body,
    offered,
    only,
    or_text,
)

MAX_ITEMS = 10 * MAX_MESSAGES
MAX_INCLUDED = 100
UNENCRYPTED = "plain:"
"""Marks the copy of reasoning in `encrypted_content`, which is all that some frameworks keep of a streamed item."""
_STATELESS = "responses are not stored, so send the whole conversation as input"


class InputText(Strict):
    type: Annotated[
        Literal["input_text", "output_text", "reasoning_text", "summary_text"],
        offered("input_text", "output_text", "reasoning_text", "summary_text", why=TEXT_ONLY),
    ]
    text: str
    annotations: Harmless[Any] = None
    logprobs: Harmless[Any] = None
    parsed: Harmless[Any] = None
    prompt_cache_breakpoint: Harmless[Any] = None


_Parts = Annotated[list[InputText], Field(max_length=MAX_PARTS, fail_fast=True)]
Texts = Annotated[_Parts, or_text(_Parts, lambda text: {"type": "input_text", "text": text})]


class _Item(Strict):
    id: Harmless[str] = None
    status: Harmless[str] = None


class InputMessage(_Item):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Texts
    phase: Harmless[str] = None


class InputReasoning(_Item):
    type: Literal["reasoning"]
    content: Texts | None = None
    summary: Texts | None = None
    encrypted_content: str | None = None

    @property
    def text(self) -> str:
        copy = self.encrypted_content or ""
        if not self.content and copy.startswith(UNENCRYPTED):
            return copy.removeprefix(UNENCRYPTED)
        return _joined(self.content or self.summary or [])


class InputCall(_Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str
    parsed_arguments: Harmless[Any] = None
    caller: Harmless[Any] = None
    async_: Harmless[bool] = Field(None, alias="async")
    namespace: Any = only()


class InputResult(_Item):
    type: Literal["function_call_output"]
    call_id: str | None = None
    output: Texts
    name: Harmless[str] = None
    caller: Harmless[Any] = None
    namespace: Any = only()


def _typed(item: object) -> object:
    """A message may leave out its type. The official client's own items have fields that are merely null."""
    if not isinstance(item, dict):
        return item
    if item.get("type") == "item_reference":
        raise ValueError(_STATELESS)
    return {"type": "message"} | {key: value for key, value in item.items() if value is not None}


Item = Annotated[
    InputMessage | InputReasoning | InputCall | InputResult, Field(discriminator="type"), BeforeValidator(_typed)
]
_Items = Annotated[list[Item], Field(min_length=1, max_length=MAX_ITEMS, fail_fast=True)]


class FunctionTool(Strict):
    type: Annotated[Literal["function"], offered("function", why="only functions that the client runs are offered")]
    name: str
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None
    """Every call fits the schema. Default false."""
    output_schema: Harmless[Any] = None
    defer_loading: Any = only(False)
    allowed_callers: Any = only(["direct"])

    def as_tool(self) -> dict[str, Any]:
        function = self.model_dump(include={"name", "description", "parameters", "strict"})
        return {"type": "function", "function": function}


class ForcedFunction(Strict):
    type: Literal["function"]
    name: str


class AllowedFunctions(Strict):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[ForcedFunction] = Field(min_length=1, max_length=MAX_TOOLS)


class TextFormat(NamedSchema):
    type: Literal["text", "json_object", "json_schema"]


class TextOptions(Strict):
    format: TextFormat | None = None
    verbosity: Harmless[str] = None


class ReasoningOptions(Strict):
    effort: str | None = None
    summary: Harmless[str] = None
    generate_summary: Harmless[str] = None
    context: Any = only("auto")
    mode: Any = only("standard")


def _includable(name: str) -> str:
    if name.endswith("logprobs"):
        raise ValueError("logprobs are offered by /v1/chat/completions")
    return name


class ResponseBody(Strict):
    model: str = Field(min_length=1)
    """A base model's name or a checkpoint's path."""
    input: Annotated[_Items, or_text(_Items, lambda text: {"role": "user", "content": text})]
    """The whole conversation so far."""
    instructions: str | None = None
    """The system prompt."""
    max_output_tokens: Int32 | None = Field(None, ge=1)
    """Default: up to the end of the context."""
    temperature: float | None = None
    top_p: float | None = Field(None, ge=0, le=1)
    stream: bool | None = None
    tools: list[FunctionTool] | None = Field(None, max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ToolChoice[ForcedFunction | AllowedFunctions] = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    show_schema: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    include: list[Annotated[str, AfterValidator(_includable)]] | None = Field(None, max_length=MAX_INCLUDED)
    """There is nothing more to include, since reasoning is always returned in full."""
    metadata: Harmless[dict[str, Any]] = None
    store: Harmless[bool] = None
    user: Harmless[str] = None
    safety_identifier: Harmless[str] = None
    service_tier: Harmless[str] = None
    stream_options: Harmless[Any] = None
    prompt_cache_key: Harmless[str] = None
    prompt_cache_options: Harmless[Any] = None
    prompt_cache_retention: Harmless[str] = None
    storage_routing: Harmless[Any] = None
    access_programs: Harmless[Any] = None
    image: Harmless[Any] = None
    max_tool_calls: Harmless[int] = None  # It counts only hosted tools.
    previous_response_id: Any = only(why=_STATELESS)
    conversation: Any = only(why=_STATELESS)
    prompt: Any = only()
    background: Any = only(False)
    background_options: Any = only()
    context_management: Any = only([])
    moderation: Any = only()
    top_logprobs: Any = only(0)
    truncation: Any = only("disabled")

    def as_chat(self) -> ChatBody:
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        same = {"model", "temperature", "top_p", "stream", "parallel_tool_calls", "show_schema"}
        fields = self.model_dump(include=same) | {
            "messages": [*system, *map(_message, _turns(self.input))],
            "max_tokens": self.max_output_tokens,
            "tools": [tool.as_tool() for tool in self.tools or ()],
            "tool_choice": _tool_choice(self.tool_choice),
            "reasoning_effort": self.reasoning and self.reasoning.effort,
            "chat_template_kwargs": self.chat_template_kwargs,
        }
        if form := self.text and self.text.format:
            fields["response_format"] = {
                "type": form.type,
                "json_schema": {"description": form.description, "schema": form.schema_, "strict": form.strict},
            }
        return chat_body(fields)


def _turns(items: list[Item]) -> list[list[Item]]:
    """The items of one reply, its reasoning, text and calls, become one turn."""
    turns = [items[:1]]
    for before, item in pairwise(items):
        both_messages = isinstance(before, InputMessage) and isinstance(item, InputMessage)
        if _is_reply(before) and _is_reply(item) and not both_messages:
            turns[-1].append(item)
        else:
            turns.append([item])
    return turns


def _is_reply(item: Item) -> bool:
    return item.role == "assistant" if isinstance(item, InputMessage) else not isinstance(item, InputResult)


def _message(turn: list[Item]) -> dict[str, Any]:
    if isinstance(first := turn[0], InputResult):
        return {"role": "tool", "tool_call_id": first.call_id, "content": _joined(first.output)}
    if isinstance(first, InputMessage) and not _is_reply(first):
        return {"role": first.role, "content": _joined(first.content)}
    calls = (item for item in turn if isinstance(item, InputCall))
    return {
        "role": "assistant",
        "content": "".join(_joined(item.content) for item in turn if isinstance(item, InputMessage)),
        "reasoning_content": "".join(item.text for item in turn if isinstance(item, InputReasoning)),
        "tool_calls": [{"id": c.call_id, "function": {"name": c.name, "arguments": c.arguments}} for c in calls],
        "prefix": False,
    }


def _joined(parts: list[InputText]) -> str:
    return "".join(part.text for part in parts)


def _tool_choice(choice: str | ForcedFunction | AllowedFunctions | None) -> object:
    if isinstance(choice, ForcedFunction):
        return {"type": "function", "function": {"name": choice.name}}
    if isinstance(choice, AllowedFunctions):
        allowed = {"mode": choice.mode, "tools": list(map(_tool_choice, choice.tools))}
        return {"type": "allowed_tools", "allowed_tools": allowed}
    return choice
