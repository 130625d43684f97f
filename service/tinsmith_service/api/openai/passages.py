"""Decodes tokens into passages of text with their logprobs. Streamed and whole replies use the same code."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tinsmith.chat.reading import Delta
from tinsmith.protocol.wire import unpack_tensor
from tinsmith.v1.common_pb2 import Tensor
from tinsmith.v1.sampling_pb2 import STOP_REASON_STOP, SampledSequence, SampleResponse, TopK

from ...core.text import Stops, Transcript
from .order import Order, Prompt
from .shapes import FinishReason

NEVER = -9999.0
"""OpenAI's stand-in for minus infinity, which JSON lacks."""


class Scored(NamedTuple):
    token: int
    offset: int
    logprob: float | None
    top: Sequence[tuple[int, float]]
    """Best first."""


class Passage(NamedTuple):
    text: str = ""
    scored: Sequence[Scored] = ()
    """Empty unless logprobs are wanted."""
    finish_reason: FinishReason | None = None
    reasoning: str = ""
    calls: Sequence[dict[str, Any]] = ()
    stop: str = ""
    """The stop string that ended the choice, if one did."""

    def then(self, following: "Passage") -> "Passage":
        """Prepends this passage, an echoed prompt with only text and logprobs, to `following`."""
        return following._replace(text=self.text + following.text, scored=[*self.scored, *following.scored])


class ChoiceReader:
    def __init__(self, order: Order, continues: bool, offset: int) -> None:
        self._scores, self._offset = order.top is not None, offset
        self._reply = order.reader and order.reader.again()
        spelling = order.tokenizer.spelling
        hidden = frozenset() if order.body.skip_special_tokens is False else spelling.special
        if self._reply:
            hidden, continues = self._reply.grammar.hidden, self._reply.continues
        self._transcript = Transcript(spelling, order.stops, hidden=hidden, continues=continues)

    def read(self, part: SampledSequence) -> Passage:
        tokens, transcript = unpack_tensor(part.tokens).tolist(), self._transcript
        stopped = part.stop_reason == STOP_REASON_STOP
        pieces, offsets = [], []
        for count, token in enumerate(tokens, 1):
            offsets.append(self._offset + transcript.position)
            pieces.append(transcript.add(token, stops_sample=stopped and count == len(tokens)))
        scored = _score(tokens, offsets, part.logprobs, part.topk_logprobs) if self._scores else []
        text = "".join(pieces) + (transcript.finish() if part.stop_reason else "")
        said = self._reply.feed(text) if self._reply else Delta(text)
        if not part.stop_reason:
            return Passage(said.content, scored, None, said.reasoning)
        said = said.then(self._reply.finish()) if self._reply else said
        ended: FinishReason = "tool_calls" if said.calls else "stop"
        reason: FinishReason = ended if stopped or transcript.stopped else "length"
        return Passage(said.content, scored, reason, said.reasoning, said.calls, transcript.stopped)


def read_prompt(order: Order, prompt: Prompt, response: SampleResponse | None) -> Passage:
    """Returns the prompt as a passage. `response` is required if the request asks for the prompt's logprobs."""
    if prompt.text is not None:
        text, offsets = prompt.text, order.tokenizer.starts(prompt.text) if order.scores_prompt else []
    else:
        transcript = Transcript(order.tokenizer.spelling, Stops(), hidden=frozenset(), continues=False)
        pieces, offsets = [], []
        for token in prompt.tokens:
            offsets.append(transcript.position)
            pieces.append(transcript.add(token))
        text = "".join(pieces) + transcript.finish()
    if response is None or not order.scores_prompt:
        return Passage(text)
    rest = _score(prompt.tokens[1:], offsets[1:], response.prompt_logprobs, response.topk_prompt_logprobs)
    return Passage(text, [Scored(prompt.tokens[0], 0, None, ()), *rest])


def _score(tokens: list[int], offsets: list[int], logprobs: Tensor, top: TopK) -> list[Scored]:
    if not tokens:
        return []
    tops: list[Sequence[tuple[int, float]]] = [()] * len(tokens)
    if top.tokens.data:
        rows = zip(unpack_tensor(top.tokens).tolist(), _finite(top.logprobs).tolist(), strict=True)
        tops = [list(zip(*row, strict=True)) for row in rows]
    return [Scored(*each) for each in zip(tokens, offsets, _finite(logprobs).tolist(), tops, strict=True)]


def _finite(logprobs: Tensor) -> np.ndarray:
    values = unpack_tensor(logprobs)
    return np.where(np.isneginf(values), NEVER, values)
