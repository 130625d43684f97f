"""Claims jobs while it has room, in embedded or cluster mode."""

import asyncio
import logging
from contextlib import suppress
from typing import Any

from tinsmith_store.database.outage import STORAGE_ERRORS
from tinsmith_store.process.settings import JobSettings
from tinsmith_store.store import Store

from ..core import Core
from ..core.jobs import Claim, Queue
from .attempt import Attempt
from .scratch import remove_abandoned

logger = logging.getLogger(__name__)

LOOK_SECONDS = 3


class Runner:
    def __init__(self, core: Core, store: Store, settings: JobSettings) -> None:
        self._core, self._blobs, self._settings = core, store.blobs, settings
        self.queue = Queue(store.db, settings)
        self._attempts: dict[str, asyncio.Task[None]] = {}
        self._claiming, self._woken = asyncio.Lock(), asyncio.Event()
        self._stopped = False

    def wake(self) -> None:
        self._woken.set()

    async def run(self, _: object = None) -> None:
        """Look for jobs until cancelled, since no message tells of a lease or a wait that has run out."""
        try:
            await asyncio.to_thread(remove_abandoned)
            while True:
                self._woken.clear()
                while await self._start_next():
                    pass
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._woken.wait(), LOOK_SECONDS)
        finally:
            self._stopped = True
            for attempt in (attempts := list(self._attempts.values())):
                attempt.cancel()
            await asyncio.gather(*attempts, return_exceptions=True)

    async def run_next(self) -> None:
        """Run one attempt at the next job to its end, if there is a job and room for it."""
        if attempt := await self._start_next():
            logger.info("a task runs %s", attempt.get_name())
            await asyncio.wait([attempt])

    async def _start_next(self) -> asyncio.Task[None] | None:
        async with self._claiming:
            claim: Claim | None = None
            if len(self._attempts) < self._settings.job_slots:
                with suppress(*STORAGE_ERRORS):
                    claim = await self.queue.claim([*self._attempts], self._core.models.offered)
            if claim is None or self._stopped:
                return None
            attempt = Attempt(self._core, self._blobs, self.queue, claim, self._settings.job_mib)
            self._attempts[claim.job_id] = task = asyncio.create_task(attempt.run(), name=claim.job_id)
            task.add_done_callback(self._forget)
            return task

    def _forget(self, task: asyncio.Task[Any]) -> None:
        del self._attempts[task.get_name()]
        if not task.cancelled() and (error := task.exception()):
            logger.error("%s was dropped, and starts again when its lease ends", task.get_name(), exc_info=error)
        self.wake()
