"""A model by its name: one of the service's, or one behind an OpenAI-style endpoint."""

import json
import logging
import math
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .chat import Message, Renderer, Tool, as_text, read_messages
from .chat.template import in_openai_form
from .clients.sampling import SamplingClient
from .clients.service import ServiceClient
from .errors import BadRequestError, RequestFailedError
from .extras import require_extra
from .protocol.masking import without_secrets
from .protocol.wire import is_checkpoint, show
from .types import SampledSequence, SamplingParams

logger = logging.getLogger(__name__)

RendererOf = Callable[[Any], Renderer]
"""Makes a renderer from a tokenizer. Commands use it to pass their template and options to a model."""


MODEL_NAMES = "a base model, a checkpoint, or https://HOST/v1#MODEL"


class Written(NamedTuple):
    message: Message
    text: str
    """With its reasoning and calls, as a reward reads it."""
    sample: SampledSequence
    """An endpoint's has only its `stop_reason`."""


class ChatModel(ABC):
    """A model that writes replies and picks between answers. Calls block, and may come from several threads."""

    def write(
        self, messages: Sequence[Message], max_tokens: int, temperature: float, seed: int, tools: Sequence[Tool] = ()
    ) -> tuple[Message, bool]:
        """A reply, and whether the model ended it before `max_tokens`."""
        params = SamplingParams(max_tokens=max_tokens, temperature=temperature, seed=seed)
        [written] = self.write_several(messages, 1, params, tools)
        return written.message, written.sample.stop_reason == "stop"

    @abstractmethod
    def write_several(
        self, messages: Sequence[Message], count: int, params: SamplingParams, tools: Sequence[Tool] = ()
    ) -> list[Written]:
        """An endpoint is given only `max_tokens`, `temperature` and `seed`."""

    @abstractmethod
    def choose(self, question: str, first: str, second: str) -> float | None:
        """The probability of the first answer, given that it is one of the two. None if the reply was neither."""


def is_endpoint(name: str) -> bool:
    return name.startswith(("http://", "https://"))


def open_model(service: ServiceClient | None, name: str, renderer_of: RendererOf = Renderer) -> ChatModel:
    """A base model, a checkpoint's path, or `https://HOST/v1#MODEL`, which needs no service."""
    return Endpoint(name) if is_endpoint(name) else Served(open_sampler(service, name), renderer_of)


def open_sampler(service: ServiceClient | None, name: str) -> SamplingClient:
    """Open a sampler on a base model or a checkpoint."""
    if service is None or is_endpoint(name):
        raise BadRequestError(
            f"{show(without_secrets(name))} must be a base model or a checkpoint of a Tinsmith service"
        )
    return service.create_sampling_client(**{"model_path" if is_checkpoint(name) else "base_model": name})


def context_length(service: ServiceClient, base_model: str) -> int:
    models = service.get_server_capabilities().supported_models
    return next(model.max_context_length or 0 for model in models if model.model_name == base_model)


class Served(ChatModel):
    def __init__(self, sampler: SamplingClient, renderer_of: RendererOf = Renderer) -> None:
        self._sampler, self._renderer = sampler, renderer_of(sampler.get_tokenizer())

    def write_several(
        self, messages: Sequence[Message], count: int, params: SamplingParams, tools: Sequence[Tool] = ()
    ) -> list[Written]:
        renderer, reader = self._renderer, self._renderer.reader(messages, tools)
        params = replace(params, stop=renderer.end_tokens or None, skip_draws=True)
        written = []
        for sample in self._sampler.sample(renderer.prompt(messages, tools), count, params).result().sequences:
            reply = reader.read(sample.tokens)
            # The rest of a prefilled reply needs its leading space.
            content = reply["content"].rstrip() if reader.continues else reply["content"].strip()
            written.append(Written(reply | {"content": content}, renderer.text(sample.tokens, reader), sample))
        return written

    def choose(self, question: str, first: str, second: str) -> float | None:
        """Compares the answers' logprobs, so that even a model too small to follow the format gives an answer."""
        chat, renderer = [{"role": "user", "content": question}], self._renderer
        # As a prefill, each answer comes where the model would write it, after any markup of the template.
        answered = [renderer.prompt([*chat, {"role": "assistant", "content": each}]) for each in (first, second)]
        alike = [one == other for one, other in zip(*answered, strict=False)]
        shared = [*alike[:-1], False].index(False)
        asked = [self._sampler.compute_logprobs(tokens, len(tokens) - shared) for tokens in answered]
        one, other = (sum(logprob or 0 for logprob in future.result()) for future in asked)
        return math.exp(one - np.logaddexp(one, other))


def read_endpoint(name: str) -> tuple[str, str, str]:
    """An endpoint's URL, model and key."""
    url, _, model = name.partition("#")
    if not model:
        raise BadRequestError(f"{show(without_secrets(name))} names no model; write it as https://HOST/v1#MODEL")
    # Not OPENAI_API_KEY, which must not go to whatever host a command names.
    return url, model, os.environ.get("TINSMITH_JUDGE_API_KEY") or "none"


class Endpoint(ChatModel):
    def __init__(self, name: str) -> None:
        url, self._model, key = read_endpoint(name)
        self._shown = f"{self._model} at {without_secrets(url)}"
        require_extra("recipes", "an OpenAI-style endpoint", ["openai"])
        import openai

        self._client, self._error = openai.OpenAI(base_url=url, api_key=key, max_retries=5), openai.OpenAIError
        self._logprobs: dict[str, Any] = {"logprobs": True, "top_logprobs": 20}
        self._takes_tools = True
        self._unsupported: set[str] = set()

    def write_several(
        self, messages: Sequence[Message], count: int, params: SamplingParams, tools: Sequence[Tool] = ()
    ) -> list[Written]:
        """One request for each, since many endpoints ignore or refuse `n`."""
        if messages[-1].get("prefix"):  # Some would continue it and others begin a new turn, and none says which.
            raise BadRequestError(f"{self._shown} cannot be told to continue a prefilled reply")
        written = []
        for place in range(count):
            options = _options(params if params.seed is None else replace(params, seed=params.seed + place))
            choice, _ = self._complete(in_openai_form(messages), **options, **{"tools": tools} if tools else {})
            ended = choice.finish_reason in ("stop", "tool_calls")
            sample = SampledSequence([], [], "stop" if ended else "length", "")
            written.append(Written(message := _message(choice), as_text(message), sample))
        return written

    def chat(self, messages: Sequence[Message], params: SamplingParams, tools: Sequence[Tool]) -> tuple[Message, int]:
        """The reply, and the total of prompt and completion tokens, or 0 if the endpoint reports no usage."""
        choice, usage = self._complete(in_openai_form(messages), tools=tools, **_options(params))
        return _message(choice), usage.total_tokens if usage else 0

    def reply(self, messages: Sequence[Message], params: SamplingParams, tools: Sequence[Tool] = ()) -> tuple[str, int]:
        """Like `chat`, but as text. The text of a reply that calls tools is its first call as JSON."""
        options = _options(params)
        if tools and self._takes_tools:
            try:
                choice, usage = self._complete(messages, tools=tools, **options)
            except BadRequestError:
                choice, usage = self._complete(messages, **options)
                self._takes_tools = False  # Many servers need a flag for them, and the prompt describes them too.
        else:
            choice, usage = self._complete(messages, **options)
        text = choice.message.content or ""
        if calls := choice.message.tool_calls:
            text = json.dumps({"name": calls[0].function.name, "arguments": calls[0].function.arguments})
        return text, usage.total_tokens if usage else 0

    def choose(self, question: str, first: str, second: str) -> float | None:
        messages, logprobs = [{"role": "user", "content": question}], self._logprobs
        try:
            choice, _ = self._complete(messages, max_tokens=16, temperature=0, **logprobs)
        except BadRequestError:
            if not logprobs:
                raise
            choice, _ = self._complete(messages, max_tokens=16, temperature=0)
            self._logprobs = {}  # Not every endpoint offers them. If the question was at fault, the retry has raised.
        top = choice.logprobs.content[0].top_logprobs if choice.logprobs and choice.logprobs.content else []
        one, other = (sum(math.exp(t.logprob) for t in top if t.token.strip() == answer) for answer in (first, second))
        # The reply begins with an answer.
        if top and max(top, key=lambda t: t.logprob).token.strip() in (first, second):
            return one / (one + other)
        said = re.search(rf"\b({first}|{second})\b", choice.message.content or "", re.I if len(first) > 1 else 0)
        return float(said[1].lower() == first.lower()) if said else None

    def _complete(self, messages: Any, **options: Any) -> tuple[Any, Any]:
        # OpenAI's reasoning models refuse a temperature, and want a name for the limit that other servers may ignore.
        sent = {name: value for name, value in options.items() if name not in self._unsupported}
        if "max_tokens" in options.keys() - sent.keys():
            sent["max_completion_tokens"] = options["max_tokens"]
        try:
            completion = self._client.chat.completions.create(model=self._model, messages=messages, **sent)
        except self._error as error:
            refused, code = getattr(error, "param", None), str(getattr(error, "code", ""))
            if refused in ("max_tokens", "temperature") and refused in sent and code.startswith("unsupported"):
                if refused == "temperature" and refused not in self._unsupported:
                    logger.warning("%s takes no temperature, so it samples at its own", self._model)
                self._unsupported.add(refused)
                return self._complete(messages, **options)
            status = getattr(error, "status_code", None)
            kind = BadRequestError if status in (400, 422) else RequestFailedError
            hint = "; its key is read from TINSMITH_JUDGE_API_KEY" if status == 401 else ""
            raise kind(f"{self._shown} failed: {error}{hint}") from None
        if not getattr(completion, "choices", None):
            raise RequestFailedError(f"{self._shown} answered with no completion: {show(completion)}")
        return completion.choices[0], completion.usage


def _options(params: SamplingParams) -> dict[str, Any]:
    seed = {} if params.seed is None else {"seed": params.seed % 2**31}
    return {"max_tokens": params.max_tokens, "temperature": params.temperature, **seed}


def _message(choice: Any) -> Message:
    said = {"role": "assistant", "content": (choice.message.content or "").strip()}
    # Servers use either name.
    if reasoning := getattr(choice.message, "reasoning_content", None) or getattr(choice.message, "reasoning", None):
        said["reasoning_content"] = reasoning
    return read_messages([said | {"tool_calls": choice.message.tool_calls}], "the endpoint's reply")[0]
