"""Logs and stores the samples that fail, since they have no journal that would.

Failures that are alike share one row and one log line a minute, so a flood of them costs little more than a few.
"""

import asyncio
import logging
import math
import secrets
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import Context
from functools import partial
from typing import NamedTuple

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from tinsmith.errors import APIConnectionError, TinsmithError
from tinsmith.protocol.wire import BASE_SAMPLER_PREFIX
from tinsmith.v1 import common_pb2 as pb
from tinsmith_store.database import Database
from tinsmith_store.database.outage import retry_on_outage
from tinsmith_store.tables import Run, SampleFailure

from ..deployment import SampleOrder, Workers
from ..errors import code_name
from ..tenancy.access import Caller
from ..validation.checks import MAX_NAME

logger = logging.getLogger(__name__)

REFUSALS = pb.ERROR_CODE_BAD_REQUEST, pb.ERROR_CODE_NOT_FOUND, pb.ERROR_CODE_QUOTA_EXCEEDED
"""The errors that the client can mend. Any other means that the service failed."""
_HARMLESS = pb.ERROR_CODE_CANCELLED, pb.ERROR_CODE_CONFLICT, pb.ERROR_CODE_RATE_LIMITED
"""The sample or its run was cancelled, or the client is told to send it again in a moment."""

GROUP_SECONDS, SAVE_SECONDS = 60, 1
MOST_MESSAGES, MOST_GROUPS, KEPT_ROWS = 10, 100, 1000
"""These limits hold for each tenant and error code, so a flood of refusals displaces no other failure."""
MAX_MESSAGE = 10_000


class _Group(NamedTuple):
    """What the failures of one row have in common."""

    tenant_id: str
    code: int
    base_model: str = ""
    run_id: str = ""
    """As the request gave it, so there may be no such run."""
    message: str | None = None


class _Tally(NamedTuple):
    id: str
    message: str
    samples: int = 0
    last_at: float = 0


class FailedSamples:
    def __init__(self, db: Database, workers: Workers) -> None:
        self._db, self._workers = db, workers
        self._tallies: dict[_Group, _Tally] = {}
        self._unsaved: set[_Group] = set()
        self._groups: Counter[tuple[str, int]] = Counter()
        self._saving: asyncio.Task[None] | None = None

    def note(self, order: SampleOrder, error: pb.Error) -> None:
        """Record the error with which an admitted sample ended."""
        if self._count(_Group(order.tenant_id, error.code, order.model, order.run_id or "", error.message)):
            ids = {"sampler_id": order.sampler_id} | ({"run_id": order.run_id} if order.run_id else {})
            _log(error.code, ids)

    def note_refusal(self, caller: Caller, sampler_id: str, error: TinsmithError) -> None:
        """Record why a request was not admitted. The `sampler_id` may be any text, so it is not logged."""
        if isinstance(error, APIConnectionError):  # Clients ask again, as while the model first loads.
            return
        model, run_id = sampler_id.removeprefix(BASE_SAMPLER_PREFIX), sampler_id.rpartition(":v")[0][:MAX_NAME]
        origin = (model, "") if model in self._workers.models else ("", run_id if run_id.isprintable() else "")
        if self._count(_Group(caller.tenant_id, error.code, *origin, error.message)):
            _log(error.code, {})

    @contextmanager
    def noting_refusal(self, caller: Caller, sampler_id: str = "") -> Iterator[None]:
        """For a front end that can refuse a request itself, as when a chat is too long for the context."""
        try:
            yield
        except TinsmithError as error:
            if error.code in REFUSALS:
                self.note_refusal(caller, sampler_id, error)
            raise

    def _count(self, group: _Group) -> bool:
        """Returns whether the failure is news, and so worth a line in the log."""
        if group.code in _HARMLESS:
            return False
        message, kind = group.message or "", (group.tenant_id, group.code)
        # Past a limit, groups are no longer told apart by their message, and then neither by their run.
        coarser = (MOST_MESSAGES, group), (MOST_GROUPS, group._replace(message=None)), (math.inf, _Group(*kind))
        group = next(each for most, each in coarser if each in self._tallies or self._groups[kind] < most)
        if (tally := self._tallies.get(group)) is None:
            message = f"various errors, such as: {message}" if group.message is None else message
            # PostgreSQL's text cannot hold a NUL.
            tally = _Tally(f"samples-{secrets.token_hex(8)}", message[:MAX_MESSAGE].replace("\0", "\\0"))
            self._groups[kind] += 1
        self._tallies[group] = tally._replace(samples=tally.samples + 1, last_at=time.time())
        self._unsaved.add(group)
        if self._saving is None or self._saving.done():
            # In an empty context, or its log lines would name the caller whose sample happened to fail first.
            self._saving = asyncio.create_task(self._keep_saving(), context=Context())
        return not tally.samples and group.message is not None

    async def _keep_saving(self) -> None:
        """No sample waits for this. During an outage the counts go on in memory, within the same limits."""
        closing = time.monotonic() + GROUP_SECONDS
        while self._tallies:
            changed = {group: self._tallies[group] for group in self._unsaved}
            self._unsaved.clear()
            if time.monotonic() > closing:
                self._tallies, self._groups, closing = {}, Counter(), time.monotonic() + GROUP_SECONDS
            if changed:
                await retry_on_outage(partial(self._db.call, self._save, changed))
            await asyncio.sleep(SAVE_SECONDS)

    def _save(self, tallies: Mapping[_Group, _Tally]) -> None:
        """Writes totals and not increments, since a commit that raised may have gone through."""
        if self._db.disk:  # The disk's reserve is for the writes that free space.
            self._db.disk.require_room()
        with self._db.write() as session:
            grown = set()
            for group, tally in tallies.items():
                if row := session.get(SampleFailure, tally.id):
                    row.samples, row.last_at = tally.samples, tally.last_at
                else:
                    session.add(_new_row(session, group, tally))
                    grown.add((group.tenant_id, group.code))
            for tenant_id, code in grown:
                own = select(SampleFailure.id).filter_by(tenant_id=tenant_id, error_code=code)
                surplus = own.order_by(SampleFailure.last_at.desc()).offset(KEPT_ROWS).correlate(None)
                session.execute(delete(SampleFailure).where(SampleFailure.id.in_(surplus)))


def _new_row(session: Session, group: _Group, tally: _Tally) -> SampleFailure:
    # A failure on another tenant's public checkpoint stays off that tenant's run, since it can quote the request.
    run = session.scalar(select(Run).filter_by(id=group.run_id, tenant_id=group.tenant_id))
    return SampleFailure(
        id=tally.id,
        tenant_id=group.tenant_id,
        base_model=run.base_model if run else group.base_model,
        run_id=run.id if run else None,
        error_code=group.code,
        error_message=tally.message,
        samples=tally.samples,
        last_at=tally.last_at,
    )


def _log(code: int, ids: Mapping[str, str]) -> None:
    """The error's message is left out, since it can quote the request."""
    level, what = (logging.INFO, "was refused") if code in REFUSALS else (logging.WARNING, "failed")
    logger.log(level, "a sample %s (%s)", what, code_name(code), extra={"fields": ids})
