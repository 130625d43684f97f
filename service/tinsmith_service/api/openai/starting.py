"""Takes a request of any serving route from its body to running samples."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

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


async def start(context: RequestContext, body: B, read: Read[B]) -> Started:
    if context.caller.episode:
        async with (recording := Recording(context)).noting_failure():
            return await _start_recorded(context, recording, body, read)
    sampler_id, order = await read_order(context, body, read)
    size = len(await context.request.body())
    requests = await context.core.texts.in_turn(context.caller, size, partial(order.requests, sampler_id))
    feeds = [Feed() for _ in requests if body.stream]
    samples = await context.core.sampling.start_all(context.caller, requests, feeds)
    return Started(order, sampler_id, requests, samples, feeds)


async def read_order(context: RequestContext, body: B, read: Read[B]) -> tuple[str, Order]:
    """The sampler that answers the request, and what is asked of it. An episode's sampler answers for any model."""
    core, caller = context.core, context.caller
    if caller.episode:
        sampler_id = caller.episode.sampler_id
        base_model, chat_format = await core.samplers.remembered(caller, sampler_id)
    else:
        sampler = await context.call("OpenSampler", sampler_for(body.model))
        sampler_id, base_model, chat_format = sampler.sampler_id, sampler.base_model, sampler.chat_format
    work = partial(read, body, await core.texts.tokenizer(base_model), chat_format or ChatFormat())
    size = len(await context.request.body())
    return sampler_id, await core.texts.in_turn(caller, size, work, renders=isinstance(body, ChatBody))


async def _start_recorded(context: RequestContext, recording: Recording, body: B, read: Read[B]) -> Started:
    core, caller, size = context.core, context.caller, len(await context.request.body())
    turn, (sampler_id, order) = await core.episodes.begin(caller), await read_order(context, body, read)
    asked = [await recording.continued(order, prompt, size) for prompt in order.prompts]
    clips = order.clips or order.max_tokens is None  # The episode's cap must not make a call too long for the context.
    prompts = [each.prompt for each in asked]
    order = replace(order, prompts=prompts, max_tokens=turn.limit(order.max_tokens), clips=clips)
    requests = await core.texts.in_turn(caller, size, partial(order.requests, sampler_id))
    for request in requests:
        turn.overrule(request.params)
    drawn = await core.sampling.start_all(caller, requests)
    samples = [recording.recorded(order, each, sample) for each, sample in zip(asked, drawn, strict=True)]
    feeds = [Feed() for _ in samples if body.stream]
    for feed, sample in zip(feeds, samples, strict=False):
        feed.follow(sample.outcome)
    return Started(order, sampler_id, requests, samples, feeds)
