"""Takes a request of any serving route from its body to running samples."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, TypeVar

from tinsmith.v1.sampling_pb2 import SampleRequest
from tinsmith.v1.text_pb2 import ChatFormat

from ...core.catalog.checkpoints import sampler_for
from ...core.sampling.feed import Feed
from ...core.sampling.requests import StartedSample
from ...core.text import Tokenizer
from ..web import RequestContext
from .bodies import Body, ChatBody
from .order import Order
from .recording import Recording

B = TypeVar("B", bound=Body)
Read = Callable[[B, Tokenizer, ChatFormat], Order]


@dataclass(frozen=True)
class Started:
    order: Order
    sampler_id: str
    requests: list[SampleRequest]
    samples: list[StartedSample]
    feeds: list[Feed]
    """Empty unless the reply is streamed."""


class _Sampler(NamedTuple):
    id: str
    base_model: str
    chat_format: ChatFormat | None


async def start(context: RequestContext, body: B, read: Read[B]) -> Started:
    if context.caller.episode:
        async with (recording := Recording(context)).noting_failure():
            return await _start_recorded(context, recording, body, read)
    core, caller, size = context.core, context.caller, len(await context.request.body())
    with core.sampling.failed.noting_refusal(caller):
        sampler = await _find_sampler(context, body)
    with core.sampling.failed.noting_refusal(caller, sampler.id):
        order = await _read(context, body, read, sampler)
        requests = await core.texts.in_turn(caller, size, partial(order.requests, sampler.id))
    feeds = [Feed() for _ in requests if body.stream]
    samples = await core.sampling.start_all(caller, requests, feeds)
    return Started(order, sampler.id, requests, samples, feeds)


async def read_order(context: RequestContext, body: B, read: Read[B]) -> Order:
    """What the request would ask of its sampler."""
    return await _read(context, body, read, await _find_sampler(context, body))


async def _find_sampler(context: RequestContext, body: Body) -> _Sampler:
    """An episode's sampler answers for any model."""
    if episode := context.caller.episode:
        return _Sampler(episode.sampler_id, *await context.core.samplers.remembered(context.caller, episode.sampler_id))
    opened = await context.call("OpenSampler", sampler_for(body.model))
    return _Sampler(opened.sampler_id, opened.base_model, opened.chat_format)


async def _read(context: RequestContext, body: B, read: Read[B], sampler: _Sampler) -> Order:
    texts, size = context.core.texts, len(await context.request.body())
    work = partial(read, body, await texts.tokenizer(sampler.base_model), sampler.chat_format or ChatFormat())
    return await texts.in_turn(context.caller, size, work, renders=isinstance(body, ChatBody))


async def _start_recorded(context: RequestContext, recording: Recording, body: B, read: Read[B]) -> Started:
    core, caller, size = context.core, context.caller, len(await context.request.body())
    turn = await core.episodes.begin(caller)
    with core.sampling.failed.noting_refusal(caller):
        sampler = await _find_sampler(context, body)
    with core.sampling.failed.noting_refusal(caller, sampler.id):
        order = await _read(context, body, read, sampler)
        asked = [await recording.continued(order, prompt, size) for prompt in order.prompts]
        clips = order.clips or order.max_tokens is None  # The episode's cap must not make a call too long to fit.
        prompts = [each.prompt for each in asked]
        order = replace(order, prompts=prompts, max_tokens=turn.limit(order.max_tokens), clips=clips)
        requests = await core.texts.in_turn(caller, size, partial(order.requests, sampler.id))
    for request in requests:
        turn.overrule(request.params)
    drawn = await core.sampling.start_all(caller, requests)
    samples = [recording.recorded(order, each, sample) for each, sample in zip(asked, drawn, strict=True)]
    feeds = [Feed() for _ in samples if body.stream]
    for feed, sample in zip(feeds, samples, strict=False):
        feed.follow(sample.outcome)
    return Started(order, sampler.id, requests, samples, feeds)
