"""Translates the body of a completion or chat request into the core's sample requests."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tinsmith.chat import Message, Renderer, Tool
from tinsmith.chat.reading import ReplyReader
from tinsmith.errors import BadRequestError
from tinsmith.protocol.wire import pack_tensor
from tinsmith.v1.common_pb2 import Tensor
from tinsmith.v1.sampling_pb2 import SampleRequest, SamplingParams
from tinsmith.v1.text_pb2 import TokenizeRequest

from ...core.errors import ContextLengthError
from ...core.text import Stops, Tokenizer
from ...core.validation.checks import in_range, sequence_length
from ...core.validation.sampling import MAX_LOGPROBS, MAX_SAMPLES
from .bodies import Body, CompletionBody

DEFAULT_MAX_TOKENS = 16
MAX_ENTRIES = 1 << 21
"""The limit on logprobs and echoed tokens in one reply. In JSON, each is many times larger than in a tensor."""
MAX_STOP_BYTES = 16 << 20
"""The limit on stops and logit biases, summed over prompts, since each prompt's request has its own copy."""


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    text: str | None = None
    """The original text, if the prompt was sent as plain text."""


@dataclass(frozen=True)
class Chat:
    """What a prompt was rendered from: it is `renderer.prompt(messages, tools)`."""

    renderer: Renderer
    messages: list[Message]
    tools: list[Tool]


@dataclass(frozen=True)
class Order:
    """What a request asks for, in terms that all routes share."""

    body: Body
    tokenizer: Tokenizer
    prompts: list[Prompt]
    max_tokens: int | None
    top: int | None
    """How many of the likeliest tokens to list beside each logprob. None for no logprobs."""
    echo: bool = False
    reader: ReplyReader | None = None
    """Parses chat replies into content, reasoning and tool calls. None if the replies are wanted as raw text."""
    end_tokens: Sequence[int] = ()
    """The tokens that end a reply in the chat template."""
    grammar: str | None = None
    """What every sample must match."""
    clips: bool = False
    """Whether a `max_tokens` beyond the end of the context means that end, and is no error."""
    chat: Chat | None = None
    """None for text completions."""

    @property
    def n(self) -> int:
        return self.body.n or 1

    @property
    def scores_prompt(self) -> bool:
        return self.echo and self.top is not None

    @cached_property
    def stops(self) -> Stops:
        """Use this only after the core has checked the stop strings against its limits."""
        return Stops(self.body.stop or ())

    def requests(self, sampler_id: str) -> list[SampleRequest]:
        body, tensors = self.body, list(map(self._pack, range(len(self.prompts))))
        self._require_bounded_reply()
        params = SamplingParams(
            max_tokens=self._clipped(),
            seed=body.seed,
            temperature=body.temperature,
            top_k=body.top_k or None,
            top_p=sys.float_info.min if body.top_p == 0 else body.top_p,  # Both keep just the likeliest token.
            stop_strings=body.stop,
            stop_tokens=[*(body.stop_token_ids or ()), *(() if body.ignore_eos else self.end_tokens)],
            ignore_eos=bool(body.ignore_eos),
            min_p=body.min_p,
            frequency_penalty=body.frequency_penalty,
            presence_penalty=body.presence_penalty,
            repetition_penalty=body.repetition_penalty,
            logit_bias={int(token): bias for token, bias in (body.logit_bias or {}).items()},
            skip_draws=True,
        )
        if self.grammar:
            params.grammar = self.grammar
        common = SampleRequest(
            sampler_id=sampler_id, num_samples=self.n, params=params, topk_sample_logprobs=self.top or 0
        )
        if self.scores_prompt:
            common.include_prompt_logprobs, common.topk_prompt_logprobs = True, self.top or 0
        elif self.max_tokens == 0:  # The core refuses a request for nothing, so ask for one logprob.
            common.include_prompt_logprobs, common.prompt_logprobs_last_n = True, 1
        in_range(
            "the size in bytes of the stops and biases of all prompts",
            params.ByteSize() * len(tensors),
            0,
            MAX_STOP_BYTES,
        )
        requests = [SampleRequest(prompt=tensor) for tensor in tensors]
        for request in requests:
            request.MergeFrom(common)
        return requests

    def _clipped(self) -> int | None:
        if not self.clips or self.max_tokens is None:
            return self.max_tokens
        return min(self.max_tokens, *(self.tokenizer.model.context_length - len(each.tokens) for each in self.prompts))

    def _pack(self, index: int) -> Tensor:
        field = f"prompt[{index}]" if len(self.prompts) > 1 else "prompt"
        self._require_fit(field, len(self.prompts[index].tokens))
        try:
            tensor = pack_tensor(np.array(self.prompts[index].tokens, np.int32))
        except OverflowError:
            raise BadRequestError(f"{field} has a token id far outside the vocabulary") from None
        sequence_length(field, tensor, self.tokenizer.model)
        return tensor

    def _require_fit(self, field: str, length: int) -> None:
        context = self.tokenizer.model.context_length
        wanted = 1 if self.max_tokens is None or self.clips else self.max_tokens
        if length > context:
            raise ContextLengthError(f"{field} has {length} tokens; the context length is {context}")
        if length + wanted > context:
            raise ContextLengthError(
                f"the prompt's {length} tokens and max_tokens {wanted} exceed the context length of {context}"
            )

    def _require_bounded_reply(self) -> None:
        """The core limits each prompt's response separately, so the combined reply needs its own limit."""
        in_range("n times the number of prompts", self.n * len(self.prompts), 1, MAX_SAMPLES)
        lengths, context = [len(prompt.tokens) for prompt in self.prompts], self.tokenizer.model.context_length
        limit = context if self.max_tokens is None else self.max_tokens
        drawn = self.n * sum(min(limit, context - length) for length in lengths)
        echoed = self.n * sum(lengths) if self.echo else 0
        entries = echoed if self.top is None else (echoed + drawn) * (1 + self.top)
        for what, count, most in ("tokens", drawn, MAX_LOGPROBS), ("logprobs or echoed tokens", entries, MAX_ENTRIES):
            if count > most:
                raise BadRequestError(
                    f"the reply could hold {count} {what} and the limit is {most}; "
                    "lower n, max_tokens, the top logprobs or the number of prompts"
                )


def completion_order(body: CompletionBody, tokenizer: Tokenizer) -> Order:
    if body.best_of not in (None, body.n or 1):
        raise BadRequestError(f"best_of is {body.best_of}: this service does not offer that; leave it out or give n")
    prompts = [
        Prompt(list(tokenizer.tokenize(TokenizeRequest(text=each)).tokens), each)
        if isinstance(each, str)
        else Prompt(each)
        for each in body.prompt
    ]
    max_tokens = DEFAULT_MAX_TOKENS if body.max_tokens is None else body.max_tokens
    return Order(body, tokenizer, prompts, max_tokens, body.logprobs, bool(body.echo))
