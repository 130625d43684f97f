"""A cluster's runner of jobs: a Celery worker, with a core of its own that serves its jobs' calls."""

import asyncio
import logging
import os
import signal

from tinsmith_store.process.settings import IdleSettings, JobSettings, RedisSettings, StoreSettings

from ..runner.runner import Runner
from . import job_tasks
from .replica import assemble

logger = logging.getLogger(__name__)


def run(store_settings: StoreSettings, redis_settings: RedisSettings, idle: IdleSettings, jobs: JobSettings) -> None:
    core, workers, store = assemble((), store_settings, redis_settings, idle)
    runner = Runner(core, store, jobs)

    async def serve() -> None:
        async with asyncio.TaskGroup() as group:
            watching = group.create_task(workers.run(lambda: asyncio.sleep(0)))
            running = group.create_task(runner.run())
            running.add_done_callback(lambda _: watching.cancel())
            for signum in (signal.SIGINT, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(signum, running.cancel)
            job_tasks.receive(redis_settings.redis_url, jobs.job_slots, runner.run_next)
            logger.info("running up to %d jobs", jobs.job_slots)
        os._exit(0)  # Its jobs have been handed back, and Celery's threads have no more to do.

    asyncio.run(serve())
