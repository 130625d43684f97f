"""The Celery task that runs a job. It names none, and takes whichever is next, so the order is the database's."""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from tinsmith_store.messaging import queues
from tinsmith_store.workers import roster

TASK, QUEUE = "tinsmith.run_job", "tinsmith.jobs"
EXPIRY_SECONDS = 60


def sender(redis_url: str) -> Callable[[], object]:
    """For an API. Errors are dropped, since a runner also finds a job whose task was lost."""
    app, thread = queues.make_app(redis_url), ThreadPoolExecutor(1, "jobs")
    route: Any = {"exchange": "", "routing_key": QUEUE, "queue": QUEUE, "declare": []}
    return lambda: thread.submit(app.send_task, TASK, expires=EXPIRY_SECONDS, **route)


def receive(redis_url: str, slots: int, run_next: Callable[[], Coroutine[Any, Any, None]]) -> None:
    loop, app = asyncio.get_running_loop(), queues.make_app(redis_url)

    # It lasts as long as its attempt. It is acknowledged on receipt, so no visibility timeout can start it twice.
    @app.task(name=TASK, shared=False)
    def run_job() -> None:
        with suppress(CancelledError):
            asyncio.run_coroutine_threadsafe(run_next(), loop).result()

    # With a thread to spare, a full runner drops a task at once, and does not hold it back.
    queues.consume(app, roster.new_address(), QUEUE, threads=slots + 1)
