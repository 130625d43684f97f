"""Small pieces that several parts of the core use."""

import asyncio
import functools
import hashlib
from collections.abc import Awaitable, Callable
from typing import Any, ParamSpec, TypeVar

from google.protobuf.message import Message
from google.protobuf.timestamp_pb2 import Timestamp
from sqlalchemy import Select, func, select
from sqlalchemy.orm import Session

from tinsmith.v1 import common_pb2

from .validation.checks import in_range

P = ParamSpec("P")
T = TypeVar("T")

SMALL_BYTES = 4 << 10


def threaded(function: Callable[P, T]) -> Callable[P, Awaitable[T]]:
    """Make a function that blocks on the store awaitable, so that the event loop never blocks."""

    @functools.wraps(function)
    async def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        return await asyncio.to_thread(function, *args, **kwargs)

    return wrapper


async def sized(size_bytes: int, work: Callable[[], T]) -> T:
    """Work on a small message takes less than the hop to a thread, and involves no blob."""
    return work() if size_bytes <= SMALL_BYTES else await asyncio.to_thread(work)


def fingerprint(message: Message) -> str:
    return hashlib.sha256(message.SerializeToString(deterministic=True)).hexdigest()


def timestamp(seconds: float | None) -> Timestamp | None:
    return None if seconds is None else Timestamp(seconds=int(seconds), nanos=int(seconds % 1 * 1e9))


def paged(session: Session, query: Select[Any], page: common_pb2.Page) -> tuple[list[Any], common_pb2.Cursor]:
    limit = page.limit if page.HasField("limit") else 100
    in_range("limit", limit, 1, 1000)
    total = session.execute(select(func.count()).select_from(query.subquery())).scalar_one()
    rows = list(session.scalars(query.limit(limit).offset(page.offset)))
    return rows, common_pb2.Cursor(limit=limit, offset=page.offset, total_count=total)
