"""Renews a worker's lease, and declares other workers dead when their leases expire."""

import asyncio
import logging
import time
from collections.abc import Callable
from functools import partial

from tinsmith_store.database import Database
from tinsmith_store.database.outage import retry_on_outage
from tinsmith_store.tables import WorkerState
from tinsmith_store.workers import roster

logger = logging.getLogger(__name__)

RENEWALS = 4
"""How many times a worker renews within one lease period."""
FOR_GOOD = 1e10


class Membership:
    id: str

    def __init__(self, db: Database, offer: roster.Offer, lease_seconds: float | None) -> None:
        """Without `lease_seconds` this is the model's only worker, as in embedded mode.

        In a cluster `db` is a connection of its own, so that a renewal never queues behind other work.
        """
        self._db, self.offer, self.model = db, offer, offer.base_model
        self._sole, self._seconds = lease_seconds is None, lease_seconds or FOR_GOOD
        self.address, self.state = roster.new_address(), WorkerState.LOADING
        self._renewed_at = self._wary_until = time.monotonic()
        self._writing = asyncio.Lock()
        self.base_id: str | None = None
        """The identity of the loaded model.

        It is checked against the database whenever the worker starts taking work.
        """
        self._base_checked = False

    async def join(self) -> None:
        id_ = roster.new_id(self.address)
        terms = self.offer, self.state, self._seconds, self.base_id
        await retry_on_outage(lambda: self._db.call(roster.join, self._db, id_, *terms))
        self.id, self._renewed_at = id_, time.monotonic()
        if self._sole:
            await retry_on_outage(lambda: self._declare_dead(self._db, only_silent=False))

    async def become(self, state: WorkerState) -> None:
        self.state = state
        await self._renew()

    async def keep(self, on_lost: Callable[[], None]) -> None:
        """Renew the lease until cancelled. This runs on the event loop, so the lease expires if the loop hangs."""
        while True:
            await asyncio.sleep(self._seconds / RENEWALS)
            if not await self._renew():
                logger.warning("this worker was silent past its lease and has lost its runs; it joins again")
                on_lost()
                await self.join()

    async def reap(self, db: Database) -> None:
        """This may wait for locks, so `db` must not be the lease's connection."""
        if not self._sole and not self._is_late() and time.monotonic() >= self._wary_until:
            await self._declare_dead(db, only_silent=True)

    async def set_alone(self, work: str | None) -> None:
        async with self._writing:
            await retry_on_outage(lambda: self._db.call(roster.set_alone, self._db, self.id, work))

    async def leave(self, load_error: str | None) -> None:
        await retry_on_outage(lambda: self._db.call(roster.leave, self._db, self.id, load_error))

    async def _declare_dead(self, db: Database, only_silent: bool) -> None:
        for id_ in await db.call(roster.reap_peers, db, self.model, self.id, only_silent):
            logger.warning("worker %s is dead, and its runs will be restored", id_)

    async def _renew(self) -> bool:
        base_id = None if self._base_checked or self.state == WorkerState.LOADING else self.base_id
        renew = partial(self._db.call, roster.renew, self._db, self.id, self.state, self._seconds, base_id)
        alive = await retry_on_outage(renew, self._be_wary)
        self._base_checked |= base_id is not None
        if self._is_late():
            await self._be_wary()
        self._renewed_at = time.monotonic()
        return alive

    def _is_late(self) -> bool:
        return time.monotonic() - self._renewed_at > 2 * self._seconds / RENEWALS

    async def _be_wary(self, _: str = "") -> None:
        """Declare no worker dead for one lease period.

        Whatever delayed this worker, such as a database restart, may have delayed all the others too.
        """
        self._wary_until = time.monotonic() + self._seconds
