"""Long polls for operations. A waiting call sleeps until a message wakes it, and makes no queries meanwhile."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from sqlalchemy import select

from tinsmith.errors import NotFoundError
from tinsmith.protocol.wire import show
from tinsmith.v1 import operations_pb2 as ops
from tinsmith.v1 import service_pb2 as pb
from tinsmith_store.database import Database
from tinsmith_store.database.lookups import MOST_KEYS
from tinsmith_store.database.outage import STORAGE_ERRORS
from tinsmith_store.database.statement import ByKeys
from tinsmith_store.runs.journal import OperationRow
from tinsmith_store.tables import Operation, Run, Status, WorkerRole

from ..deployment import Workers
from ..tenancy.access import Caller
from ..tenancy.ownership import Whereabouts, find_whereabouts
from .statuses import Statuses
from .wakeups import Listener, Wakeups

BRIEF_OPERATIONS = 16
RECHECK_SECONDS = 10
"""How often all waiting calls are compared with the database. This bounds the delay that a lost message causes."""
NEWS_SECONDS = 15
"""A call that has waited this long also returns if its operations now wait for something else.

So a client can afford long polls and still say what it waits for.
"""
TICK_SECONDS = 1

_RUN = Run.base_model, Run.worker_id, Run.fence
_ROWS = ByKeys(select(*(getattr(Operation, name) for name in OperationRow._fields), Run.tenant_id, *_RUN).join(Run))
_STANDINGS = ByKeys(select(Operation.id, Operation.status, Operation.error_message, *_RUN).join(Run))


class _Standing(NamedTuple):
    """All that decides what a call's first operation waits for, and whether a later one can have ended."""

    operation_id: str
    delay: str | None
    obstacle: str | None
    fence: int
    """Only a cancellation ends operations out of order, and it raises this."""


class Waits:
    def __init__(self, db: Database, workers: Workers, wakeups: Wakeups, statuses: Statuses) -> None:
        self._db, self._workers, self._wakeups, self._statuses = db, workers, wakeups, statuses
        self._sleeping: dict[Listener, _Standing] = {}
        self._rechecking: asyncio.Task[None] | None = None

    async def wait(self, caller: Caller, request: pb.WaitOperationsRequest) -> list[ops.OperationStatus]:
        loop = asyncio.get_running_loop()
        started, first_reasons = loop.time(), None
        deadline = started + request.timeout_seconds
        if request.timeout_seconds >= NEWS_SECONDS:  # Long polls end together, and so share their queries.
            deadline -= deadline % TICK_SECONDS
        with self._wakeups.listen(request.run_id) as progress:
            while True:
                progress.clear()  # Clear before reading, so that an operation that ends in between is not missed.
                rows = await self._rows(caller, request)
                first = min(rows, key=lambda row: row.position)
                progress.position, standing = first.position, self._standing(first)
                own = [OperationRow(*row[: len(OperationRow._fields)]) for row in rows]
                statuses = await self._statuses.of(Whereabouts(first.base_model, first.worker_id), own)
                reasons = [status.waiting_for for status in statuses]
                if reasons != (first_reasons := first_reasons or reasons):
                    deadline = min(deadline, started + NEWS_SECONDS)
                if not all(reasons) or loop.time() >= deadline:
                    return statuses
                self._workers.follow(request.run_id)  # Only now is it known to be the caller's run.
                with self._rechecked(progress, standing), suppress(TimeoutError):
                    async with asyncio.timeout_at(deadline):
                        await progress.wait()

    async def _rows(self, caller: Caller, request: pb.WaitOperationsRequest) -> list[Any]:
        run_id, ids = request.run_id, list(request.operation_ids)
        if len(ids) <= BRIEF_OPERATIONS:
            found = await self._db.look_up(_ROWS, ids)
        else:
            found = await self._db.call(self._read, _ROWS, [ids])
        own = {id_: row for id_, row in found.items() if (row.run_id, row.tenant_id) == (run_id, caller.tenant_id)}
        if len(own) < len(set(ids)):  # A deleted run has no operations, and its error should say why.
            await self._db.call_small(self._require_run, caller, run_id)
        return require_all(run_id, ids, own)

    def _require_run(self, caller: Caller, run_id: str) -> None:
        with self._db.direct() as direct:
            find_whereabouts(direct, caller, run_id)

    def _standing(self, row: Any) -> _Standing:
        obstacle = self._workers.obstacle(row.base_model, row.worker_id, WorkerRole.TRAIN)
        return _Standing(row.id, row.error_message, obstacle, row.fence)

    @contextmanager
    def _rechecked(self, listener: Listener, standing: _Standing) -> Iterator[None]:
        self._sleeping[listener] = standing
        if self._rechecking is None or self._rechecking.done():
            self._rechecking = asyncio.create_task(self._keep_rechecking())
        try:
            yield
        finally:
            del self._sleeping[listener]

    async def _keep_rechecking(self) -> None:
        while self._sleeping:
            await asyncio.sleep(RECHECK_SECONDS)
            sleeping = list(self._sleeping.items())
            ids = list({standing.operation_id for _, standing in sleeping})
            parts = [ids[start : start + MOST_KEYS] for start in range(0, len(ids), MOST_KEYS)]
            rows = {}
            with suppress(*STORAGE_ERRORS):  # Then every call is woken, and tells its client of the outage.
                rows = await self._db.call(self._read, _STANDINGS, parts)
            for listener, standing in sleeping:
                row = rows.get(standing.operation_id)
                if row is None or row.status != Status.PENDING or self._standing(row) != standing:
                    listener.set()

    def _read(self, query: ByKeys, parts: list[list[str]]) -> dict[str, Any]:
        with self._db.direct() as direct:
            return {id_: row for ids in parts for id_, row in query.run(direct, ids).items()}


def require_all(run_id: str, ids: Sequence[str], found: dict[str, Any]) -> list[Any]:
    if missing := [id_ for id_ in ids if id_ not in found]:
        raise NotFoundError(f"run {run_id} has no operation {show(missing[0])}")
    return [found[id_] for id_ in ids]
