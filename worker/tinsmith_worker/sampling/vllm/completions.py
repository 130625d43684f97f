"""Draws and scores tokens on a server, for one tenant."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...engine import SamplingOptions
from . import asking
from .base import Base
from .client import Chunk, Client, Row, UnservedError


@dataclass(frozen=True)
class Completions:
    """Each method's `model` is the name that the server has for an adapter."""

    client: Client
    base: Base
    context_length: int
    salt: str
    """Requests share cached prefixes only if they have the same."""

    def stream(
        self, model: str, tokens: np.ndarray, options: SamplingOptions, **own: Any
    ) -> AsyncGenerator[Chunk, None]:
        request = {"model": model, "prompt": tokens.tolist(), "cache_salt": self.salt, "seed": 0}
        request |= {"max_tokens": options.max_tokens} | asking.parameters(options, self.base.eos, self.base.vocab_size)
        return self.client.complete(request | own)

    async def draw(self, model: str, tokens: np.ndarray, options: SamplingOptions, **own: Any) -> list[Row]:
        async with aclosing(self.stream(model, tokens, options, **own)) as chunks:
            return [row async for chunk in chunks for row in chunk.rows]

    async def weigh(self, model: str, tokens: np.ndarray, candidates: list[int]) -> list[float]:
        """The raw logprob of each candidate for the next token."""
        options = SamplingOptions(1, temperature=0, top_sample_logprobs=len(candidates))
        [row] = await self.draw(model, tokens, options, logprob_token_ids=candidates)
        if not row.top.keys() >= set(candidates):
            raise UnservedError("it ignores logprob_token_ids, so it is older than this worker supports")
        return [row.top[candidate] for candidate in candidates]

    async def score(self, model: str, tokens: np.ndarray, top: int) -> list[Row]:
        """Raw logprobs of all tokens but the first. vLLM takes none of them from its cache."""
        options = SamplingOptions(0, temperature=0, top_sample_logprobs=top)
        if len(tokens) != self.context_length:
            rows = await self.draw(model, tokens, options, echo=True, return_token_ids=True)
        else:  # It takes no prompt that fills its context, so the last token is scored as one that it could draw.
            before, last = tokens[:-1], int(tokens[-1])
            [best] = await self.draw(model, before, options, max_tokens=1)
            [logprob] = await self.weigh(model, before, [last])
            rows = [*await self.score(model, before, top), Row(last, logprob, best.top)]
        if [row.token for row in rows] != tokens[1:].tolist():
            raise UnservedError("it scored other tokens than it was given")
        return rows
