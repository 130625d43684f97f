"""Takes a request of any serving route from its body to running samples."""

from collections.abc import Callable
from dataclasses import dataclass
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

B = TypeVar("B", bound=Body)


@dataclass(frozen=True)
class Started:
    order: Order
    sampler_id: str
    requests: list[SampleRequest]
    samples: list[StartedSample]
    feeds: list[Feed]
    """Empty unless the reply is streamed."""


async def start(context: RequestContext, body: B, read: Callable[[B, Tokenizer, ChatFormat], Order]) -> Started:
    sampler = await context.call("OpenSampler", sampler_for(body.model))
    tokenizer = await context.core.texts.tokenizer(sampler.base_model)

    def translate() -> tuple[Order, list[SampleRequest]]:
        order = read(body, tokenizer, sampler.chat_format)
        return order, order.requests(sampler.sampler_id)

    size, renders = len(await context.request.body()), isinstance(body, ChatBody)
    order, requests = await context.core.texts.in_turn(context.caller, size, translate, renders)
    feeds = [Feed() for _ in requests if body.stream]
    samples = await context.core.sampling.start_all(context.caller, requests, feeds)
    return Started(order, sampler.sampler_id, requests, samples, feeds)
