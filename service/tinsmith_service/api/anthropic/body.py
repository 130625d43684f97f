"""The body of a request to the Messages API, and the chat that it stands for."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import Field

from tinsmith.errors import BadRequestError

from ...core.text.chats import MAX_MESSAGES
from ...core.validation.sampling import MAX_STOP_STRINGS
from ..openai.bodies import MAX_TOOLS, ChatBody, Harmless, Int32, Schema, Strict, chat_body, offered, only, or_text

MAX_BLOCKS = 1000
_MODES = {"auto": "auto", "any": "required", "none": "none"}


class _Cacheable(Strict):
    cache_control: Harmless[Any] = None


class TextBlock(_Cacheable):
    type: Literal["text"]
    text: str
    citations: Harmless[Any] = None
    parsed_output: Harmless[Any] = None


def _as_block(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


_TextBlocks = Annotated[list[TextBlock], Field(max_length=MAX_BLOCKS, fail_fast=True)]
Texts = Annotated[_TextBlocks, or_text(_TextBlocks, _as_block)]


class ThinkingBlock(_Cacheable):
    type: Literal["thinking"]
    thinking: str
    signature: Harmless[str] = None


class RedactedThinkingBlock(_Cacheable):
    """Only Anthropic can read it."""

    type: Literal["redacted_thinking"]
    data: Harmless[str] = None


class ToolUseBlock(_Cacheable):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]
    caller: Harmless[Any] = None
    toolset_name: Any = only()


class ToolResultBlock(_Cacheable):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Texts | None = None
    is_error: bool | None = None
    """The model sees the content after `Error: `."""
    status: Any = only("completed")
    toolset_name: Any = only()

    def as_message(self) -> dict[str, Any]:
        text = _joined(self.content or [])
        marked = f"Error: {text}" if self.is_error and not text.startswith("Error") else text
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": marked}


Block = TextBlock | ThinkingBlock | RedactedThinkingBlock | ToolUseBlock | ToolResultBlock
_Blocks = Annotated[list[Annotated[Block, Field(discriminator="type")]], Field(max_length=MAX_BLOCKS, fail_fast=True)]


class InputTurn(Strict):
    role: Literal["user", "assistant", "system"]
    content: Annotated[_Blocks, or_text(_Blocks, _as_block)]


class ClientTool(_Cacheable):
    type: Annotated[
        Literal["custom"] | None, offered("custom", None, why="only tools that the client defines and runs are offered")
    ] = None
    name: str
    description: str | None = None
    input_schema: Schema
    strict: bool | None = None
    """Every call fits the schema."""
    input_examples: list[dict[str, Any]] | None = Field(None, fail_fast=True)
    eager_input_streaming: Harmless[bool] = None
    defer_loading: Any = only(False)
    allowed_callers: Any = only(["direct"])

    def as_tool(self) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description, "parameters": self.input_schema}
        return {"type": "function", "function": function | {"strict": self.strict, "examples": self.input_examples}}


class ToolUseChoice(Strict):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Strict):
    type: Literal["enabled", "disabled", "adaptive"]
    """`adaptive` leaves it to the model."""
    budget_tokens: Int32 | None = Field(None, ge=1)
    display: Harmless[str] = None


class OutputFormat(Strict):
    type: Literal["json_schema"]
    schema_: Schema = Field(alias="schema")


class OutputConfig(Strict):
    format: OutputFormat | None = None
    effort: str | None = None
    """As `reasoning_effort` in chat completions."""


class CountBody(_Cacheable):
    model: str = Field(min_length=1)
    """A base model's name or a checkpoint's path."""
    messages: list[InputTurn] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    """If the last one is the assistant's, the model continues it."""
    system: Texts | None = None
    tools: list[ClientTool] | None = Field(None, max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ToolUseChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None
    """The older place of `output_config.format`."""
    show_schema: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    speed: Harmless[str] = None

    def as_chat(self) -> ChatBody:
        return chat_body(self._fields())

    def _fields(self) -> dict[str, Any]:
        system = [{"role": "system", "content": _joined(self.system)}] if self.system else []
        config = self.output_config or OutputConfig()
        fields: dict[str, Any] = {
            "model": self.model,
            "messages": [*system, *_messages(self.messages)],
            "tools": [tool.as_tool() for tool in self.tools or ()],
            "reasoning_effort": config.effort,
            "show_schema": self.show_schema,
            "chat_template_kwargs": self.chat_template_kwargs,
        }
        if choice := self.tool_choice:
            if choice.type == "tool" and choice.name is None:
                raise BadRequestError("'tool_choice.name' is missing")
            fields["tool_choice"] = _MODES.get(choice.type) or {"type": "function", "function": {"name": choice.name}}
            fields["parallel_tool_calls"] = not choice.disable_parallel_tool_use
        if form := config.format or self.output_format:
            fields["response_format"] = {"type": "json_schema", "json_schema": {"schema": form.schema_, "strict": True}}
        if self.thinking and self.thinking.type == "disabled":
            fields["reasoning_effort"] = "none"
        elif self.thinking and self.thinking.type == "enabled":
            if self.thinking.budget_tokens is None:
                raise BadRequestError("'thinking.budget_tokens' is missing")
            fields["thinking_token_budget"] = self.thinking.budget_tokens
        return fields


class MessageBody(CountBody):
    max_tokens: Int32 = Field(ge=1)
    """The reply also ends where the context does."""
    temperature: float | None = None
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: Int32 | None = None
    stop_sequences: list[str] | None = Field(None, max_length=MAX_STOP_STRINGS)
    stream: bool | None = None
    metadata: Harmless[dict[str, Any]] = None
    service_tier: Harmless[str] = None
    inference_geo: Harmless[str] = None
    diagnostics: Harmless[Any] = None
    container: Any = only()
    context_management: Any = only({}, {"edits": []}, {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]})
    mcp_servers: Any = only([])

    def _fields(self) -> dict[str, Any]:
        same = self.model_dump(include={"max_tokens", "temperature", "top_p", "top_k", "stream"})
        return super()._fields() | same | {"stop": self.stop_sequences}


def _messages(turns: Sequence[InputTurn]) -> Iterator[dict[str, Any]]:
    """As at Anthropic, consecutive turns of one role are one turn."""
    for role, run in groupby(turns, lambda turn: turn.role):
        blocks = [block for turn in run for block in turn.content]
        allowed = (TextBlock, ToolResultBlock) if role == "user" else TextBlock
        for block in blocks:
            if isinstance(block, ToolResultBlock) if role == "assistant" else not isinstance(block, allowed):
                raise BadRequestError(f"a message of the {role} cannot have a {block.type} block")
        if role == "assistant":
            yield _reply(blocks)
            continue
        yield from (results := [block.as_message() for block in blocks if isinstance(block, ToolResultBlock)])
        if (texts := [block for block in blocks if isinstance(block, TextBlock)]) or not results:
            yield {"role": role, "content": _joined(texts)}


def _reply(blocks: Sequence[Block]) -> dict[str, Any]:
    """A reply's blocks are the pieces of one text, so nothing goes between them."""
    uses = (block for block in blocks if isinstance(block, ToolUseBlock))
    return {
        "role": "assistant",
        "content": "".join(block.text for block in blocks if isinstance(block, TextBlock)),
        "reasoning_content": "".join(block.thinking for block in blocks if isinstance(block, ThinkingBlock)),
        "tool_calls": [{"id": use.id, "function": {"name": use.name, "arguments": use.input}} for use in uses],
    }


def _joined(blocks: Sequence[TextBlock]) -> str:
    return "\n\n".join(block.text for block in blocks)
