"""Moves the samples of in-flight samplers to the weights that their run publishes."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from tinsmith.errors import NotFoundError
from tinsmith.protocol.ids import parse_weight_version
from tinsmith_store.database import Database
from tinsmith_store.database.outage import retry_on_outage
from tinsmith_store.runs.lease import newest_published

from ..engine import Moving, Weights
from .samplers import Samplers

LOOK_SECONDS = 3
"""How often a run is looked up without news of it, which may be lost, or never be sent once the run has moved."""


class Following:
    """Follows each run for as long as it has an in-flight request here."""

    def __init__(self, db: Database, samplers: Samplers) -> None:
        self._db, self._samplers = db, samplers
        self._followers: dict[str, _Follower] = {}

    @asynccontextmanager
    async def weights(self, sampler_id: str, tenant: str) -> AsyncIterator[Moving]:
        """They begin no older than the last that the sampler's run had published before this call."""
        run_id = parse_weight_version(sampler_id)[0]
        if run_id not in self._followers:
            self._followers[run_id] = _Follower(self._db, self._samplers, run_id, tenant)
        follower = self._followers[run_id]
        follower.requests += 1
        try:
            yield await follower.newest()
        finally:
            follower.requests -= 1
            if not follower.requests:
                self._followers.pop(run_id).task.cancel()

    def note(self, version: str) -> None:
        """Handle the news of a weight version, which may have been published."""
        if follower := self._followers.get(parse_weight_version(version)[0]):
            follower.news.set()


class _Follower:
    def __init__(self, db: Database, samplers: Samplers, run_id: str, tenant: str) -> None:
        self._db, self._samplers, self._run_id, self._tenant = db, samplers, run_id, tenant
        self._moving: Moving | None = None
        self._pinned: str | None = None
        self._askers: list[asyncio.Future[Moving]] = []
        self.requests, self.news = 0, asyncio.Event()
        self.task = asyncio.create_task(self._follow())

    def newest(self) -> asyncio.Future[Moving]:
        self._askers.append(asker := asyncio.get_running_loop().create_future())
        self.news.set()
        return asker

    async def _follow(self) -> None:
        async with AsyncExitStack() as pin:
            while True:
                self.news.clear()
                askers, self._askers = self._askers, []
                if askers and self._samplers.contested(self._tenant):
                    self._pinned = None  # Queue again, or a steady flow of requests would keep the pin for ever.
                try:
                    moving = await self._catch_up(pin)
                except Exception as error:  # Only new requests fail. Running ones go on with the weights they have.
                    for asker in askers:
                        if not asker.done():
                            asker.set_exception(error)
                else:
                    for asker in askers:
                        if not asker.done():
                            asker.set_result(moving)
                with suppress(TimeoutError):
                    async with asyncio.timeout(LOOK_SECONDS):
                        await self.news.wait()

    async def _catch_up(self, pin: AsyncExitStack) -> Moving:
        version = await self._look_up()
        while self._moving is None or version != self._pinned:
            # Pins are limited, so followers that waited for the next while they held the last could deadlock.
            self._pinned = None
            await pin.aclose()
            try:
                weights = Weights(version, await pin.enter_async_context(self._samplers.weights(version, self._tenant)))
            except NotFoundError:  # It may have been superseded and closed since it was looked up.
                if (later := await self._look_up()) == version:
                    raise
                version = later
            else:
                self._moving = self._moving or Moving(self._run_id, weights)
                self._moving.latest, self._pinned = weights, version
        return self._moving

    async def _look_up(self) -> str:
        return await retry_on_outage(lambda: self._db.call_small(newest_published, self._db, self._run_id))
