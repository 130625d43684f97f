"""Tracks the samples that stay open for seconds. Most end sooner, and cause no query here."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from sqlalchemy import bindparam, case, delete, insert, select, update
from sqlalchemy.orm import Session

from tinsmith.errors import ConflictError
from tinsmith.v1.sampling_pb2 import SampleOutcome
from tinsmith_store.database import Database
from tinsmith_store.database.dialects import Now
from tinsmith_store.database.outage import STORAGE_ERRORS
from tinsmith_store.database.statement import Statement
from tinsmith_store.storage.expiry import OPEN, SAVED
from tinsmith_store.tables import Run, Sampler, SampleWait

from ..deployment import SampleOrder
from .room import Party

LOOK_SECONDS = 3
MARK_SECONDS = 4 * LOOK_SECONDS
"""How long a mark lasts without renewal, so that the marks of a dead replica expire."""
MOST_SAMPLERS = 1000

STOPPED = Run.cancelled_at.is_not(None) & ~SAVED
"""Matches a sampler, joined to its run, if the run was cancelled. Its checkpoints can still be sampled."""
_BEGAN = Statement(update(Sampler).where(Sampler.id == bindparam("sampler")).values(open_since=bindparam("began")))


def stopped_error() -> ConflictError:
    return ConflictError("this sampler's run was cancelled; only its checkpoints can still be sampled")


class Wait(NamedTuple):
    """A tenant's open samples of one model, on one replica."""

    tenant_id: str
    base_model: str
    samples: int
    since: float


class LongSamples:
    """Marks long samples in the database, so that every replica sees what a tenant or a run waits for.

    It also ends the long samples of a cancelled run.
    """

    def __init__(self, db: Database) -> None:
        self._db, self._replica = db, secrets.token_hex(8)
        self._of_parties: dict[Party, dict[object, float]] = {}
        self._of_samplers: dict[str, dict[asyncio.Timeout, float]] = {}
        """Both hold when each open sample began, oldest first. This one has only the samples of runs."""
        self._looking: asyncio.Task[None] | None = None

    async def watch(self, order: SampleOrder, outcome: Awaitable[SampleOutcome]) -> SampleOutcome:
        if self._looking is None or self._looking.done():
            self._looking = asyncio.create_task(self._keep_looking())
        own = self._of_parties.setdefault(party := Party(order.tenant_id, order.model), {})
        own[outcome] = time.time()
        try:
            return await (self._unless_stopped(order.sampler_id, outcome) if order.run_id else outcome)
        finally:
            del own[outcome]
            if not own:
                del self._of_parties[party]

    def waits_here(self) -> list[Wait]:
        """All of this replica's open samples, however young. Call this on the event loop."""
        return [Wait(*party, len(own), next(iter(own.values()))) for party, own in self._of_parties.items()]

    def waits_elsewhere(self, session: Session) -> list[Wait]:
        marks = select(*(getattr(SampleWait, name) for name in Wait._fields))
        marks = marks.where(SampleWait.replica != self._replica, SampleWait.expires_at > Now())
        return [Wait(*row) for row in session.execute(marks)]

    async def _unless_stopped(self, sampler_id: str, outcome: Awaitable[SampleOutcome]) -> SampleOutcome:
        own, scope = self._of_samplers.setdefault(sampler_id, {}), asyncio.timeout(None)
        own[scope] = time.time()
        try:
            async with scope:
                return await outcome
        except TimeoutError:
            if not scope.expired():
                raise
            return SampleOutcome(error=stopped_error().to_proto())
        finally:
            del own[scope]
            if not own:
                del self._of_samplers[sampler_id]

    async def _keep_looking(self) -> None:
        marked: set[str] = set()
        told: list[Wait] = []
        while self._of_parties or told:
            await asyncio.sleep(LOOK_SECONDS)
            long_ago, samplers = time.time() - LOOK_SECONDS, islice(self._of_samplers.items(), MOST_SAMPLERS)
            since = {id_: began for id_, own in samplers if (began := next(iter(own.values()))) <= long_ago}
            waits = [wait for wait in self.waits_here() if wait.since <= long_ago]
            if waits or told:
                with suppress(*STORAGE_ERRORS):
                    self._end(await self._db.call(self._mark, waits, since, marked))
            marked, told = set(since), waits

    def _end(self, sampler_ids: list[str]) -> None:
        for id_ in sampler_ids:
            for scope in self._of_samplers.get(id_, ()):
                if not scope.expired():
                    scope.reschedule(0)

    def _mark(self, waits: Sequence[Wait], since: Mapping[str, float], marked: set[str]) -> list[str]:
        """Returns the samplers whose run was cancelled."""
        with self._db.write() as session:
            session.execute(delete(SampleWait).filter_by(replica=self._replica))
            for wait in waits:
                terms = {"replica": self._replica, "expires_at": Now() + MARK_SECONDS}
                session.execute(insert(SampleWait).values(**wait._asdict(), **terms))
            # Skip locked rows: their marks can wait for the next round, and waiting for a lock could deadlock.
            free = select(Sampler.id, Sampler.open_since).where(Sampler.id.in_({*since, *marked}))
            now, marks = time.time(), dict(session.execute(free.with_for_update(skip_locked=True)).all())
            changed = [id_ for id_, began in marks.items() if began != since.get(id_)]
            _BEGAN.run_many(session, ({"sampler": id_, "began": since.get(id_)} for id_ in changed))
            until = case((Sampler.open_since.is_(None), now), else_=now + MARK_SECONDS)
            renewal = update(Sampler).where(Sampler.id.in_(marks), OPEN).values(last_used_at=now, open_until=until)
            session.execute(renewal, execution_options={"synchronize_session": False})
            return list(session.scalars(select(Sampler.id).join(Run).where(Sampler.id.in_(since), STOPPED)))
