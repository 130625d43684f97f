"""Messages from workers, through Redis.

Progress and news of stored weights are published. A sample's outcome goes to the list of the API that requested it.

Outcomes are not published, since Redis disconnects a subscriber whose output buffer exceeds some megabytes.
"""

import asyncio
import logging
import random
import time
from collections.abc import Awaitable, Callable, Sequence

import redis

from . import messages
from .frames import decode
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
            if address in (EVERYONE, SAMPLERS, WORKERS):
                publishing(pipeline, address, frames)
            else:
                pipeline.rpush(_list_of(address), frames)
                pipeline.expire(_list_of(address), KEEP_SECONDS)
        pipeline.execute()

    return Outbox(deliver)


async def listen(redis_url: str, address: str, on_message: OnMessage, on_gap: Callable[[], None]) -> None:
    """For an API. Runs until cancelled. `on_gap` is called whenever progress may have been missed."""
    reader = async_client(redis_url)

    async def collect() -> None:
        while True:
            if popped := await reader.blpop([_list_of(address)], BLOCK_SECONDS):
                _hand_over(popped[1], on_message)

    async with reader, asyncio.TaskGroup() as group:
        group.create_task(subscribe(redis_url, [EVERYONE], on_message, on_gap))
        group.create_task(_reconnecting(collect))


async def subscribe(
    redis_url: str,
    channels: Sequence[str],
    on_message: OnMessage,
    on_gap: Callable[[], None],
    on_failure: Callable[[], None] = lambda: None,
    quiet_seconds: float = BLOCK_SECONDS,
) -> None:
    """Runs until cancelled. `on_failure` is called again and again during an outage, and `on_gap` after it.

    A subscriber is not told of a failover. So after `quiet_seconds` it publishes an empty message, and expects it back.
    """
    reader = async_client(redis_url)

    async def read() -> None:
        async with reader.pubsub() as subscription:
            await subscription.subscribe(*channels)
            heard_at = time.monotonic()
            while True:
                # With equal timeouts, all subscribers would publish at once, and each would receive all those messages.
                if event := await subscription.get_message(timeout=quiet_seconds * random.uniform(1, 1.5)):
                    heard_at = time.monotonic()
                    if event["type"] == "subscribe":
                        on_gap()
                    elif event["type"] == "message":
                        _hand_over(event["data"], on_message)
                elif time.monotonic() - heard_at > 3 * quiet_seconds:
                    raise redis.ConnectionError("what is published does not arrive")
                else:
                    await publishing(reader.pipeline(), channels[0], b"").execute()

    async with reader:
        await _reconnecting(read, on_failure)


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
