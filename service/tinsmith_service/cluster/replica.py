"""Assembles one API replica. Except for samples in progress, it holds no state that another replica would need."""

import asyncio
import os
from collections.abc import Sequence
from pathlib import Path

import redis

from tinsmith.errors import TinsmithError
from tinsmith_store.connect import check_redis, open_store
from tinsmith_store.messaging import redis_clients
from tinsmith_store.process.settings import IdleSettings, ListenSettings, RedisSettings, StoreSettings
from tinsmith_store.store import Store

from ..core import Core, Wakeups
from ..core.tenancy.keys import Keys
from ..home import ensure_admin_key
from ..serving import Job, serve
from .job_tasks import sender
from .workers import ClusterWorkers

COUNT_SECONDS = 0.25


class SharedCalls:
    """Counts each tenant's calls across replicas. While Redis is down, calls go uncounted so that work continues."""

    def __init__(self, redis_url: str) -> None:
        self._client = redis_clients.async_client(redis_url, connections=8)

    async def count(self, tenant_id: str, second: int) -> int:
        key = f"tinsmith.calls.{tenant_id}.{second}"
        try:
            async with asyncio.timeout(COUNT_SECONDS), self._client.pipeline() as pipeline:
                pipeline.incr(key)
                pipeline.expire(key, 10)
                count, _ = await pipeline.execute()
        except (redis.RedisError, OSError):
            return 0
        return int(count)


def run(
    models: Sequence[str],
    store_settings: StoreSettings,
    redis_settings: RedisSettings,
    listen: ListenSettings,
    idle: IdleSettings,
    jobs: Sequence[Job] = (),
    home: Path | None = None,
) -> None:
    """A local cluster adds jobs of its own, and a home in which clients find its address and key."""
    core, workers, _ = assemble(models, store_settings, redis_settings, idle, listen.sample_mib)
    core.jobs.on_queued = sender(redis_settings.redis_url)
    if home:
        ensure_admin_key(home, core.keys)
    else:
        _require_admin_key(core.keys)
    asyncio.run(serve(core, listen, [workers.run, *jobs], home))


def assemble(
    models: Sequence[str],
    store_settings: StoreSettings,
    redis_settings: RedisSettings,
    idle: IdleSettings,
    sample_mib: int = ListenSettings.sample_mib,
) -> tuple[Core, ClusterWorkers, Store]:
    check_redis(redis_settings)
    store, wakeups, redis_url = open_store(store_settings), Wakeups(), redis_settings.redis_url
    workers = ClusterWorkers(store.db, redis_url, models, wakeups)
    return Core(store, workers, wakeups, SharedCalls(redis_url), idle, workers.peers, sample_mib), workers, store


def _require_admin_key(keys: Keys) -> None:
    if key := os.environ.get("TINSMITH_ADMIN_KEY"):
        keys.set_first_admin_key(key)
    elif not keys.has_first_admin_key():
        raise TinsmithError("this cluster has no admin key yet: set TINSMITH_ADMIN_KEY to tml-$(openssl rand -hex 32)")
