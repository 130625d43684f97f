"""Messages from workers, through Redis.

Progress and news of stored weights are published. A sample's outcome goes to the list of the API that requested it.

Outcomes are not published, since Redis disconnects a subscriber whose output buffer exceeds some megabytes.
"""

import asyncio
import logging
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

import redis

from . import messages
from .frames import decode
from .interests import RUN_PREFIX, Interests
from .outbox import Batch, Outbox
from .redis_clients import BLOCK_SECONDS, async_client, client, publishing

logger = logging.getLogger(__name__)

OnMessage = Callable[[messages.Message], None]

EVERYONE = "tinsmith.progress"
"""The address of all APIs."""
SAMPLERS = "tinsmith.weights"
"""The address of all workers that sample."""
WORKERS = "tinsmith.workers"
"""The address of all workers."""
KEEP_SECONDS = 60
"""An API's list expires after this time, so that a dead API leaves nothing behind."""
RETRY_SECONDS = 0.25


def to_apis(redis_url: str) -> Outbox:
    sender = client(redis_url)

    def deliver(batch: Batch) -> None:
        pipeline = sender.pipeline()
        for address, frames in batch.items():
            if address in (EVERYONE, SAMPLERS, WORKERS) or address.startswith(RUN_PREFIX):
                publishing(pipeline, address, frames)
            else:
                pipeline.rpush(_list_of(address), frames)
                pipeline.expire(_list_of(address), KEEP_SECONDS)
        pipeline.execute()

    return Outbox(deliver)


async def listen(
    redis_url: str, address: str, on_message: OnMessage, on_gap: Callable[[], None], interests: Interests | None = None
) -> None:
    """For an API. Runs until cancelled. `on_gap` is called whenever progress may have been missed."""
    reader = async_client(redis_url)

    async def collect() -> None:
        while True:
            if popped := await reader.blpop([_list_of(address)], BLOCK_SECONDS):
                _hand_over(popped[1], on_message)

    async with reader, asyncio.TaskGroup() as group:
        group.create_task(Subscriber([EVERYONE], on_message, on_gap, interests=interests).run(redis_url))
        group.create_task(_reconnecting(collect))


@dataclass(frozen=True)
class Subscriber:
    channels: Sequence[str]
    on_message: OnMessage
    on_gap: Callable[[], None]
    """Called when the subscription begins, and when it begins again after an outage."""
    on_failure: Callable[[], None] = lambda: None
    """Called again and again during an outage."""
    interests: Interests | None = None
    quiet_seconds: float = BLOCK_SECONDS
    """A subscriber is not told of a failover. So after this long it publishes an empty message, and expects it back."""

    async def run(self, redis_url: str) -> None:
        """Runs until cancelled."""
        async with async_client(redis_url) as reader:
            await _reconnecting(lambda: self._subscribe(reader), self.on_failure)

    async def _subscribe(self, reader: Any) -> None:
        async with reader.pubsub() as subscription:
            await subscription.subscribe(*self.channels)
            try:
                async with asyncio.TaskGroup() as group:
                    group.create_task(self._read(reader, subscription))
                    if self.interests:
                        group.create_task(self.interests.keep_subscribed(subscription))
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None

    async def _read(self, reader: Any, subscription: Any) -> None:
        heard_at = time.monotonic()
        while True:
            # With equal timeouts, all subscribers would publish at once, and each would receive all those messages.
            if await self._hear(subscription, time.monotonic() + self.quiet_seconds * random.uniform(1, 1.5)):
                heard_at = time.monotonic()
            elif time.monotonic() - heard_at > 3 * self.quiet_seconds:
                raise redis.ConnectionError("what is published does not arrive")
            else:
                await publishing(reader.pipeline(), self.channels[0], b"").execute()

    async def _hear(self, subscription: Any, deadline: float) -> bool:
        """Whether something published has arrived. A replaced primary would still confirm subscriptions."""
        while event := await subscription.get_message(timeout=max(deadline - time.monotonic(), 0)):
            if event["type"] == "message":
                _hand_over(event["data"], self.on_message)
                return True
            if event["type"] == "subscribe":
                self._note_start(event["channel"].decode())
        return False

    def _note_start(self, channel: str) -> None:
        if channel.startswith(RUN_PREFIX):  # What was published before now is lost.
            self.on_message(messages.Progress(channel.removeprefix(RUN_PREFIX)))
        else:
            self.on_gap()


def _hand_over(frames: bytes, on_message: OnMessage) -> None:
    for message in decode(frames):
        on_message(message)


async def _reconnecting(read: Callable[[], Awaitable[None]], on_failure: Callable[[], None] = lambda: None) -> None:
    told = None
    while True:
        try:
            await read()
        except (redis.RedisError, OSError) as error:
            if str(error) != told:
                logger.warning("cannot read from Redis, and will try again: %s", told := str(error))
            on_failure()
        except Exception:
            logger.exception("dropped a message that could not be read")
        await asyncio.sleep(RETRY_SECONDS)


def _list_of(address: str) -> str:
    return f"tinsmith.api.{address}"
