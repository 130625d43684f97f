"""Request bodies of the OpenAI-style routes. As at OpenAI, null selects an option's default."""

import json
from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, ValidationError

from tinsmith.errors import BadRequestError
from tinsmith.protocol.draws import MAX_BIASES

from ...core.text.chats import MAX_MESSAGES
from ...core.validation.sampling import MAX_SAMPLES, MAX_STOP_STRINGS, MAX_STOP_TOKENS, MAX_TOP_LOGPROBS

T = TypeVar("T")

MAX_PARTS = 100
MAX_TOOLS = 1000
TEXT_ONLY = "this service takes text only, and no images, audio or files"

Int32 = Annotated[int, Field(ge=-(2**31), lt=2**31)]
Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]
Length = Annotated[Int32, Field(ge=0)]
TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
Schema = dict[str, Any]
ToolChoice = Literal["none", "auto", "required"] | Annotated[T, Field(discriminator="type")] | None
Harmless = Annotated[T | None, Field(description="Accepted, and has no bearing on the reply.")]


def only(*neutral: Any, why: str = "this service does not offer that") -> Any:
    """A field for an unsupported option. It accepts only null and the no-op values that many clients send anyway."""
    advice = "leave it out" + (f" or give {' or '.join(map(json.dumps, neutral))}" if neutral else "")

    def check(value: object) -> object:
        if value is not None and value not in neutral:
            raise ValueError(f"{why}; {advice}")
        return value

    field: Any = Field(None, description=f"Not offered: {advice}.", json_schema_extra={"enum": [None, *neutral]})
    field.metadata.append(AfterValidator(check))
    return field


def offered(*values: str | None, why: str) -> BeforeValidator:
    """Says why any other value is refused."""

    def check(value: object) -> object:
        if value not in values:
            raise ValueError(why)
        return value

    return BeforeValidator(check)


def or_text(listed: Any, as_item: Callable[[str], object]) -> BeforeValidator:
    """Lets a string stand for a list of one item. Unlike a union, this keeps errors about the list precise."""
    return BeforeValidator(
        lambda value: [as_item(value)] if isinstance(value, str) else value, json_schema_input_type=str | listed
    )


def _few_biases(value: object) -> object:
    """Pydantic would count a dict's entries only after it has reported an error for each of them."""
    if isinstance(value, dict) and len(value) > MAX_BIASES:
        raise ValueError(f"it has {len(value)} tokens, and the limit is {MAX_BIASES}")
    return value


def _as_prompts(value: Any) -> list[str] | list[list[int]]:
    """Validates `prompt` by hand, since a pydantic union would report an error for every element in every branch."""
    prompts = value if isinstance(value, list) and value and not isinstance(value[0], int) else [value]
    if len(prompts) > MAX_SAMPLES:
        raise ValueError(f"it has {len(prompts)} prompts, and the limit is {MAX_SAMPLES}")
    kinds = set(map(type, prompts))
    if kinds == {str} or (kinds == {list} and all(set(map(type, each)) <= {int} for each in prompts)):
        return prompts
    raise ValueError("it must be a string, a list of token ids, or a list of either")


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, use_attribute_docstrings=True)


class StreamOptions(Strict):
    include_usage: bool | None = None
    """Send one more chunk before `[DONE]`, with no choices and the usage."""
    include_obfuscation: Harmless[bool] = None


class Body(Strict):
    model: str = Field(min_length=1)
    """A base model's name or a checkpoint's path."""
    n: int | None = Field(None, ge=1, le=MAX_SAMPLES)
    """Choices for each prompt. Default 1."""
    temperature: float | None = None
    """Default 1. 0 is greedy."""
    top_p: float | None = Field(None, ge=0, le=1)
    """Draw from the likeliest tokens that together have this probability. Default 1."""
    top_k: Int32 | None = None
    """Draw from this many of the likeliest tokens. By default, and with -1 or 0, from all."""
    seed: Int64 | None = None
    """The same request with the same seed draws the same tokens. Default: random."""
    stop: Annotated[
        Annotated[list[str], Field(max_length=MAX_STOP_STRINGS)] | None,
        or_text(list[str] | None, str),
    ] = None
    """A choice ends before the first of these strings."""
    stop_token_ids: list[Int32] | None = Field(None, max_length=MAX_STOP_TOKENS)
    """A choice ends before the first of these tokens."""
    ignore_eos: bool | None = None
    """Go on past the model's end-of-sequence token."""
    skip_special_tokens: bool | None = None
    """Leave special tokens out of the text. Default true."""
    stream: bool | None = None
    """Send server-sent events as tokens are drawn."""
    stream_options: StreamOptions | None = None
    min_p: float | None = Field(None, ge=0, le=1)
    """Draw from the tokens that are at least this fraction as likely as the likeliest. Default 0."""
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    """Subtracted from a token's logit for each time that the choice has drawn it."""
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    """Subtracted from the logit of each token that the choice has drawn."""
    repetition_penalty: float | None = None
    """Above 1, makes the tokens of the prompt and the choice less likely. Default 1."""
    logit_bias: Annotated[dict[TokenId, float] | None, BeforeValidator(_few_biases)] = None
    """From -100 to 100, added to the logits of the tokens with these ids."""
    user: Harmless[str] = None
    min_tokens: Any = only(0)


class CompletionBody(Body):
    prompt: Annotated[
        list[str] | list[list[int]],
        PlainValidator(_as_prompts, json_schema_input_type=str | list[str] | list[int] | list[list[int]]),
    ]
    """Text or token ids, or a list of either. Choice `i * n + j` is sample `j` of prompt `i`."""
    max_tokens: Length | None = None
    """Default 16. With 0, `echo` and `logprobs`, the prompt is only scored."""
    logprobs: TopCount | None = None
    """Return each token's logprob, and those of this many of the likeliest tokens in its place."""
    echo: bool | None = None
    """Put the prompt before each choice's text and logprobs."""
    best_of: Int32 | None = None
    """Not offered: leave it out or give `n`."""
    suffix: Any = only("")


class TextPart(Strict):
    type: Annotated[Literal["text"], offered("text", why=TEXT_ONLY)]
    text: str
    cache_control: Harmless[Any] = None
    prompt_cache_breakpoint: Harmless[Any] = None
    annotations: Harmless[Any] = None


class CalledFunction(Strict):
    name: str
    arguments: str | dict[str, Any]
    """A JSON object, or its text."""
    parsed_arguments: Harmless[Any] = None


class ToolCall(Strict):
    id: str | None = None
    type: Literal["function"] | None = None
    function: CalledFunction
    index: Harmless[int] = None


class Tool(Strict):
    type: Literal["function"]
    function: dict[str, Any]
    """`name`, `description`, and `parameters` as a JSON schema. With `strict`, every call fits the schema."""
    cache_control: Harmless[Any] = None


class Name(Strict):
    name: str


class NamedTool(Strict):
    type: Literal["function"]
    function: Name


class AllowedTools(Strict):
    mode: Literal["auto", "required"]
    tools: list[NamedTool] = Field(min_length=1, max_length=MAX_TOOLS)


class SomeTools(Strict):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class NamedSchema(Strict):
    name: Harmless[str] = None
    description: str | None = None
    """The model sees it with the schema."""
    schema_: Schema | None = Field(None, alias="schema")
    strict: bool | None = None
    """Refuse a keyword that cannot be enforced. Otherwise it is skipped."""


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class Turn(Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    """The chat template gets `developer` as `system`."""
    content: Annotated[
        Annotated[list[TextPart], Field(max_length=MAX_PARTS, fail_fast=True)] | None,
        or_text(list[TextPart] | None, lambda text: {"type": "text", "text": text}),
    ] = None
    """Text, or parts that are joined with nothing between them. A reply with calls or reasoning may lack it."""
    reasoning_content: str | None = None
    reasoning: str | None = None
    """Another name of `reasoning_content`."""
    tool_calls: list[ToolCall] | None = Field(None, max_length=MAX_TOOLS)
    tool_call_id: str | None = None
    name: str | None = None
    """For the chat template, which may not show it."""
    prefix: bool | None = None
    """Whether a last message of the assistant is continued. Default: true, unless it has calls."""
    # Clients often send an earlier reply back unchanged, which then includes these fields.
    refusal: str | None = None
    """Stands for the content of a reply that has none."""
    audio: Any = only()
    function_call: Any = only()
    annotations: Harmless[Any] = None
    parsed: Harmless[Any] = None
    provider_specific_fields: Harmless[Any] = None
    cache_control: Harmless[Any] = None

    @property
    def text(self) -> str | None:
        return self.refusal if self.content is None else "".join(part.text for part in self.content)

    def as_message(self) -> dict[str, Any]:
        shown = {"role", "reasoning_content", "reasoning", "tool_calls", "tool_call_id", "name", "prefix"}
        return self.model_dump(include=shown) | {"content": self.text}


class ChatBody(Body):
    messages: list[Turn] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    """The conversation so far, for the model's chat template."""
    max_completion_tokens: Int32 | None = Field(None, ge=1)
    """Default: up to the end of the context."""
    max_tokens: Int32 | None = Field(None, ge=1)
    """The older name of `max_completion_tokens`."""
    logprobs: bool | None = None
    """Return each token's logprob."""
    top_logprobs: TopCount | None = None
    """With `logprobs`, also those of this many of the likeliest tokens in its place."""
    tools: list[Tool] | None = Field(None, max_length=MAX_TOOLS)
    """The functions that the model may call."""
    tool_choice: ToolChoice[NamedTool | SomeTools] = None
    """Whether a call is allowed (`auto`, the default) or forced, and of which tools. `none` hides the tools."""
    parallel_tool_calls: bool | None = None
    """With false, a reply has at most one call."""
    response_format: ResponseFormat | None = None
    """Holds a reply without calls to a JSON object, or to a schema."""
    show_schema: bool | None = None
    """Put the schema of `response_format` at the end of the system prompt. Default true."""
    reasoning_effort: str | None = None
    """The chat template's option of that name. `none` turns reasoning off."""
    thinking_token_budget: Length | None = None
    """Turns reasoning on, and ends it after this many tokens. 0 turns it off."""
    chat_template: str | None = None
    """Jinja source, in place of the template of the checkpoint or the base model."""
    chat_template_kwargs: dict[str, Any] | None = None
    """The template's options, such as `enable_thinking`. They are added to those of the checkpoint."""
    metadata: Harmless[dict[str, Any]] = None
    prompt_cache_key: Harmless[str] = None
    safety_identifier: Harmless[str] = None
    prediction: Harmless[Any] = None
    prompt_cache_options: Harmless[Any] = None
    prompt_cache_retention: Harmless[str] = None
    service_tier: Harmless[str] = None
    store: Harmless[bool] = None
    verbosity: Harmless[str] = None
    audio: Any = only()
    function_call: Any = only("none", "auto")
    functions: Any = only([])
    modalities: Any = only(["text"])
    moderation: Any = only()
    web_search_options: Any = only()


def chat_body(fields: dict[str, Any]) -> ChatBody:
    """For the routes that translate their requests into chats."""
    try:
        return ChatBody.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        raise BadRequestError(f"as a chat, the request has invalid {first['loc'][0]}: {first['msg']}") from None
