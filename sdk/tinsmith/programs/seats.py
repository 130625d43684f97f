"""One role's place in one episode: where its calls go, and afterwards its side of the trajectory."""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np

from ..chat import Message, Renderer, Tool, as_text, read_messages, read_tools
from ..chat.segments import of_sample, of_turn, with_results
from ..clients.sampling import SamplingClient
from ..data import Record
from ..envs.logs import logged_messages, logged_tools
from ..envs.trajectory import Segment, Trajectory, Turn
from ..errors import BadRequestError, EpisodeLostError
from ..types import Drawn, EpisodeRecord, RecordedSequence, TensorData
from .upstreams import Foreign, Upstream

SPARE_SECONDS = 600
"""How long a record outlives the agent's time limit."""
DAY = 24 * 3600
Exchanges = Sequence[tuple[dict[str, Any], bytes]]

_renderer = lru_cache(8)(Renderer)


@dataclass(frozen=True)
class Sampling:
    temperature: float | None
    max_tokens: int
    seed: int
    skip_draws: bool = False


class Seat(ExitStack):
    def __init__(self, model: SamplingClient | str, sampling: Sampling, seconds: float) -> None:
        """`model` is a sampler, on which this opens an episode, or an endpoint's name."""
        super().__init__()
        self._model, self.overflowed, self.lost = model, False, ""
        if isinstance(model, str):
            self.upstream: Upstream = Foreign.named(model, seconds, sampling.temperature, sampling.max_tokens)
            return
        episode = model.open_episode(ttl_seconds=min(seconds + SPARE_SECONDS, DAY), **asdict(sampling))
        self._episode = self.enter_context(episode)
        self.upstream = Upstream(episode.base_url, episode.api_key, seconds, episode.ca)

    def fill(self, side: Trajectory, exchanges: Exchanges) -> None:
        """From the service's record, or for an endpoint from what the relay saw."""
        if isinstance(self._model, str):
            _from_exchanges(side, exchanges)
            return
        try:
            record = self._episode.finish()
        except EpisodeLostError as error:
            self.lost = error.message
        else:
            self.overflowed = record.overflowed
            _from_record(side, record, _renderer(self._model.get_tokenizer()), exchanges)


def last_prompt(exchanges: Exchanges) -> list[Message]:
    return _chat({"request": exchanges[-1][0]}) if exchanges else []


def _from_record(side: Trajectory, record: EpisodeRecord, renderer: Renderer, exchanges: Exchanges) -> None:
    if record.calls:
        sequences = [list(_segments(sequence, renderer.tokenizer)) for sequence in record.sequences]
        *side.earlier, side.segments = _parsed(sequences, renderer, [request for request, _ in exchanges])
        side.turns, side.weight_version = [Turn({}, "")] * len(record.calls), record.calls[-1].weight_version
        side.used_tokens = sum(len(call.prompt) + len(call.tokens) for call in record.calls)


def _from_exchanges(side: Trajectory, exchanges: Exchanges) -> None:
    """The last call's chat stands for the episode. A streamed reply is not kept, and neither is its usage."""
    side.turns, replies = [Turn({}, "")] * len(exchanges), [_decoded(reply) for _, reply in exchanges]
    for usage in (reply.get("usage") or {} for reply in replies):
        side.used_tokens += usage.get("total_tokens") or usage.get("input_tokens", 0) + usage.get("output_tokens", 0)
    chat = _chat({"request": exchanges[-1][0]} | ({"response": replies[-1]} if replies[-1] else {})) if replies else []
    side.segments = [
        Segment("action" if each["role"] == "assistant" else "context", as_text(each), parts=of_turn(each))
        for each in chat
    ]


def _parsed(
    sequences: Sequence[Sequence[Segment]], renderer: Renderer, requests: Sequence[dict[str, Any]]
) -> Iterator[list[Segment]]:
    """The segments with their `parts`. The record has only tokens, so the requests tell of tools and their results."""
    tools = list({tool["function"]["name"]: tool for request in requests for tool in _tools(request)}.values())
    results = {turn["content"] for each in requests for turn in _chat({"request": each}) if turn["role"] == "tool"}
    calls = 0
    for sequence in sequences:
        parsed: list[Segment] = []
        for segment in sequence:
            if segment.role == "action":
                parts = of_sample(renderer.reader_after(parsed[-1].text if parsed else "", tools), segment.tokens)
                calls = sum(role == "tool_call" for role, _ in parts)
            else:
                parts = with_results(renderer.markup, segment.text, results, calls)
            parsed.append(replace(segment, parts=parts))
        yield parsed


def _segments(sequence: RecordedSequence, tokenizer: Any) -> Iterator[Segment]:
    for start, end in pairwise([0, *np.flatnonzero(np.diff(sequence.mask)) + 1, len(sequence.tokens)]):
        text = tokenizer.decode(tokens := sequence.tokens[start:end].tolist())
        if sequence.mask[start]:
            drawn = None
            if whole := sequence.drawn:  # Draws say where they apply, so the first action can carry those of all.
                draws = np.empty(0, np.int64) if sequence.mask[:start].any() else whole.draws
                drawn = Drawn(whole.logprobs[start:end], TensorData(draws))
            yield Segment("action", text, tokens, sequence.logprobs[start:end].tolist(), drawn)
        else:
            yield Segment("context", text, tokens)


def _decoded(body: bytes) -> dict[str, Any]:
    with suppress(ValueError, TypeError):
        return {**json.loads(body)}
    return {}


def _tools(request: dict[str, Any]) -> list[Tool]:
    with suppress(BadRequestError):
        return read_tools(logged_tools(Record("the call", request)))
    return []


def _chat(row: dict[str, Any]) -> list[Message]:
    """Empty for what is no chat of text, such as a plain completion or an image."""
    with suppress(BadRequestError):
        return read_messages([message for _, message in logged_messages(Record("the call", row))])
    return []
