"""Looks in the database for what no message has announced: lost work, dead workers, and a request to drain."""

import asyncio
import logging

from tinsmith_store.database import Database
from tinsmith_store.database.outage import STORAGE_ERRORS, cause_of
from tinsmith_store.messaging import messages
from tinsmith_store.tables import WorkerRole
from tinsmith_store.workers import sweep

from .recovery.membership import Membership
from .reporting import Reporter
from .runs.drivers import Runs

logger = logging.getLogger(__name__)

SWEEP_SECONDS = 1


class Sweeper:
    def __init__(self, db: Database, membership: Membership, runs: Runs, reporter: Reporter) -> None:
        self._db, self._membership, self._runs, self._reporter = db, membership, runs, reporter
        self.split_roles = True
        """Whether training and sampling may have separate workers."""

    def handle(self, message: messages.Message) -> None:
        match message:
            case messages.Wake(run_id):
                self._runs.wake(run_id)
            case messages.Fenced(run_id, fence):
                self._runs.restart_below(run_id, fence)

    async def keep_sweeping(self, stop: asyncio.Event) -> None:
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            await self.sweep(stop)

    async def sweep(self, stop: asyncio.Event) -> None:
        db = self._db
        try:
            outlook = await db.call(sweep.outlook, db, self._membership.id, self._membership.model)
            self.split_roles = outlook.split_roles
            if outlook.silence:
                await self._membership.reap(db)
            if self._membership.offer.role != WorkerRole.SAMPLE:
                if outlook.orphans or outlook.silence:
                    await self._runs.place_orphans()
                await self._runs.sweep()
            if outlook.drain_asked:
                stop.set()
            await self._reporter.publish_if_due(db, self._membership.id)
        except STORAGE_ERRORS as error:
            logger.debug("cannot sweep the journal: %s", cause_of(error))
