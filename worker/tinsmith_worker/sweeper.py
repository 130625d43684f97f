"""Looks in the database for what no message has announced: lost work, dead workers, and a request to drain."""

import asyncio
import logging
import math
import random
import time
from contextlib import suppress

from tinsmith_store.database import Database
from tinsmith_store.database.outage import STORAGE_ERRORS, cause_of
from tinsmith_store.messaging import messages
from tinsmith_store.tables import WorkerRole
from tinsmith_store.workers import sweep

from .recovery.membership import Membership
from .reporting import Reporter
from .runs.drivers import Runs

logger = logging.getLogger(__name__)

SHORTEST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 1, 10
SPREAD_SECONDS = 0.5
"""Workers wake within this time after a lease runs out, so that one acts on it before most others look."""
DEAF_SECONDS = 35
"""After an outage of Redis, Celery may take this long to connect again."""


class Sweeper:
    """Messages start a worker's work. Sweeps are the safety net, and are as rare as their purposes allow.

    | A worker sweeps | To find |
    |---|---|
    | When a message asks it to | A request to drain, or a change among the workers |
    | When a lease could have run out | A dead worker |
    | Every second, if it is one of the model's two lookouts | Runs that have work and no worker |
    | Every second, while it cannot read from Redis | All its work |
    | After `LONGEST_PAUSE_SECONDS` in any case | Work whose message was lost unnoticed |
    """

    def __init__(self, db: Database, membership: Membership, runs: Runs, reporter: Reporter) -> None:
        self._db, self._membership, self._runs, self._reporter = db, membership, runs, reporter
        self.split_roles = True
        """Whether training and sampling may have separate workers."""
        self._asked = asyncio.Event()
        self._pause: float = SHORTEST_PAUSE_SECONDS
        self._deaf_until = -math.inf

    def handle(self, message: messages.Message) -> None:
        match message:
            case messages.Wake(run_id):
                self._runs.wake(run_id)
            case messages.Fenced(run_id, fence):
                self._runs.restart_below(run_id, fence)
            case messages.Sweep():
                self._asked.set()
            case messages.Deaf():
                if not self._is_deaf():
                    self._asked.set()
                self._deaf_until = time.monotonic() + DEAF_SECONDS

    async def keep_sweeping(self, stop: asyncio.Event) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._reporter.keep_publishing(self._db, self._membership))
            while True:
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._pause):
                        await self._asked.wait()
                await self._sweep(stop)

    async def sweep(self, stop: asyncio.Event) -> None:
        """The first sweep and report, which come before the worker says that it is ready."""
        await self._sweep(stop)
        await self._reporter.publish(self._db, self._membership.id)

    async def _sweep(self, stop: asyncio.Event) -> None:
        db, membership = self._db, self._membership
        self._asked.clear()
        self._pause = SHORTEST_PAUSE_SECONDS
        try:
            outlook = await db.call(sweep.outlook, db, membership.id, membership.model)
            self.split_roles, expiry = outlook.split_roles, time.monotonic() + outlook.lease_left
            if silence := outlook.lease_left < 0:
                await membership.reap(db)
            if silence or (outlook.lookout and await db.call(sweep.has_orphans, db, membership.model)):
                await self._runs.place_orphans()
            if membership.offer.role != WorkerRole.SAMPLE:
                await self._runs.sweep()
        except STORAGE_ERRORS as error:
            logger.debug("cannot sweep the journal: %s", cause_of(error))
            return
        if outlook.drain_asked:
            stop.set()
        if not (outlook.lookout or self._is_deaf()):
            due = expiry + random.uniform(0, SPREAD_SECONDS) - time.monotonic()
            self._pause = min(max(due, SHORTEST_PAUSE_SECONDS), LONGEST_PAUSE_SECONDS)

    def _is_deaf(self) -> bool:
        return time.monotonic() < self._deaf_until
