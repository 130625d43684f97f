"""The way back from a worker, in Redis. Progress and weights' news are published; an outcome goes to its asker's list.

Outcomes are not published, since Redis drops a subscriber to whom it owes more than some megabytes.
"""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable
from typing import Any

import redis
import redis.asyncio

from .. import messages
from ..frames import decode
from .outbox import Outbox

logger = logging.getLogger(__name__)

OnMessage = Callable[[messages.Message], None]

EVERYONE = "tinsmith.progress"
"""The address of all APIs."""
SAMPLERS = "tinsmith.weights"
"""The address of all workers that sample."""
KEEP_SECONDS = 60
"""The list of an API that has died goes by itself."""
WAIT_SECONDS = 2
RETRY_SECONDS = 0.25

# A blocking pop sends nothing while it waits, so by default a host that vanished would be missed for two hours.
_PROBES = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3, "TCP_USER_TIMEOUT": 25_000}
OPTIONS: Any = {
    "socket_timeout": 10,
    "socket_connect_timeout": 2,
    "socket_keepalive": True,
    "socket_keepalive_options": {
        getattr(socket, name): value for name, value in _PROBES.items() if hasattr(socket, name)
    },
}


def to_apis(redis_url: str) -> Outbox:
    client = redis.Redis.from_url(redis_url, **OPTIONS)

    def deliver(address: str, frames: bytes) -> None:
        if address in (EVERYONE, SAMPLERS):
            client.publish(address, frames)
        else:
            pipeline = client.pipeline()
            pipeline.rpush(_list_of(address), frames)
            pipeline.expire(_list_of(address), KEEP_SECONDS)
            pipeline.execute()

    return Outbox(deliver)


async def listen(redis_url: str, address: str, on_message: OnMessage, on_gap: Callable[[], None]) -> None:
    """For an API. Runs until cancelled. `on_gap` is called whenever progress may have been missed."""
    client: Any = redis.asyncio.Redis.from_url(redis_url, **OPTIONS)

    async def collect() -> None:
        while True:
            if popped := await client.blpop([_list_of(address)], WAIT_SECONDS):
                _hand_over(popped[1], on_message)

    async with client, asyncio.TaskGroup() as group:
        group.create_task(subscribe(redis_url, EVERYONE, on_message, on_gap))
        group.create_task(_reconnecting(collect))


async def subscribe(
    redis_url: str, channel: str, on_message: OnMessage, on_gap: Callable[[], None] = lambda: None
) -> None:
    client: Any = redis.asyncio.Redis.from_url(redis_url, **OPTIONS)

    async def read() -> None:
        async with client.pubsub() as subscription:
            await subscription.subscribe(channel)
            while True:
                if (event := await subscription.get_message(timeout=WAIT_SECONDS)) is None:
                    continue
                if event["type"] == "subscribe":
                    on_gap()
                elif event["type"] == "message":
                    _hand_over(event["data"], on_message)

    async with client:
        await _reconnecting(read)


def _hand_over(frames: bytes, on_message: OnMessage) -> None:
    for message in decode(frames):
        on_message(message)


async def _reconnecting(read: Callable[[], Awaitable[None]]) -> None:
    told = None
    while True:
        try:
            await read()
        except (redis.RedisError, OSError) as error:
            if str(error) != told:
                logger.warning("cannot read from Redis, and will try again: %s", told := str(error))
        except Exception:
            logger.exception("dropped a message that could not be read")
        await asyncio.sleep(RETRY_SECONDS)


def _list_of(address: str) -> str:
    return f"tinsmith.api.{address}"
