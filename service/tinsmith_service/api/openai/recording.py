"""A request in an episode. Its reply is sent only once it is recorded, so an agent never acts on unrecorded tokens."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from tinsmith.protocol.wire import unpack_tensor
from tinsmith.v1.sampling_pb2 import SampleOutcome, SampleResponse

from ...core.episodes.histories import History, as_sent_back
from ...core.episodes.records import Call, Parent
from ...core.errors import public_error
from ...core.sampling.outcomes import response_of, size_of
from ...core.sampling.requests import StartedSample
from ..web import RequestContext
from .order import Order, Prompt


class Asked(NamedTuple):
    """One prompt of a request."""

    prompt: Prompt
    text: str | None
    """After the chat template. None for a prompt of token ids, which is taken as it is."""
    parent: Parent | None = None


class Recording:
    def __init__(self, context: RequestContext) -> None:
        self._core, self._caller = context.core, context.caller

    @asynccontextmanager
    async def noting_failure(self) -> AsyncIterator[None]:
        try:
            yield
        except Exception as cause:
            await self._core.episodes.note_failure(self._caller, error := public_error(cause))
            raise error from None

    async def continued(self, order: Order, prompt: Prompt, size: int) -> Asked:
        """The prompt, with an earlier call's own tokens in place of the part that repeats that call."""
        in_turn, text = partial(self._core.texts.in_turn, self._caller, size), prompt.text
        if chat := order.chat:
            text = await in_turn(partial(chat.renderer.prompt_text, chat.messages, chat.tools), renders=True)
        if text is None or (parent := await self._core.episodes.find_parent(self._caller, text)) is None:
            return Asked(prompt, text)
        encode = partial(order.tokenizer.vocabulary.encode_after, text[: parent.characters], text[parent.characters :])
        rest, _ = await in_turn(encode)
        return Asked(replace(prompt, tokens=parent.tokens + rest), text, parent)

    def recorded(self, order: Order, asked: Asked, sample: StartedSample) -> StartedSample:
        """The sample, with an outcome that is ready once its replies are in the record."""

        async def outcome() -> SampleOutcome:
            async with self.noting_failure():
                response = response_of(drawn := await sample.outcome)
                size, work = size_of(response) + len(asked.text or ""), partial(_calls, order, asked, response)
                calls = await self._core.texts.in_turn(self._caller, size, work, renders=bool(order.chat))
                await self._core.episodes.record(self._caller, calls)
            return drawn

        task = asyncio.create_task(outcome())
        task.add_done_callback(lambda _: sample.outcome.cancel())  # It may be cancelled before it has begun.
        return replace(sample, outcome=task)


def _calls(order: Order, asked: Asked, response: SampleResponse) -> list[Call]:
    calls, shared = [], unpack_tensor(response.prompt_draws) if response.HasField("prompt_draws") else None
    for reply in response.sequences:
        if tokens := unpack_tensor(reply.tokens).tolist():  # A request may only score its prompt.
            texts = set() if asked.text is None else {asked.text + order.tokenizer.vocabulary.decode_after(tokens)}
            if (chat := order.chat) and not (order.reader and order.reader.continues):
                texts.update(as_sent_back(chat.renderer, chat.messages, chat.tools, tokens))
            histories = sorted(map(History.of, texts))
            calls.append(Call(asked.parent, asked.prompt.tokens, reply, response.weight_version, histories, shared))
    return calls
