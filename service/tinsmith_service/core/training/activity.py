"""What each run is doing, and if it is stuck, why."""

import time
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, case, exists, func, literal, null, select, true
from sqlalchemy.orm import Session

from tinsmith.v1 import runs_pb2 as pb
from tinsmith_store.tables import Operation, Run, Sampler, Status, WorkerRole

from ..common import timestamp
from ..deployment import Workers
from ..fleet import Health
from .progress import progress_of

RUNNING_SECONDS = 60


class Backlog(NamedTuple):
    """A run's pending operations or, if it has none, its samples that have been open for several seconds."""

    base_model: str
    operations: int
    tokens: int
    since: float
    waiting_for: str
    stuck: bool


class Activity:
    """The state and backlog of the runs that match `which`, as one database session sees them."""

    def __init__(self, session: Session, workers: Workers, which: ColumnElement[bool]) -> None:
        self._session = session
        self.backlogs = _backlogs(session, workers, which)
        lately = time.time() - RUNNING_SECONDS
        sampled = exists().where(Sampler.run_id == Run.id, Sampler.last_used_at > lately)
        self.state = case(
            (Run.id.in_([id_ for id_, backlog in self.backlogs.items() if backlog.stuck]), pb.RUN_STATE_STUCK),
            (Run.id.in_(self.backlogs), pb.RUN_STATE_RUNNING),
            (Run.cancelled_at.is_not(None), pb.RUN_STATE_CANCELLED),
            (Run.released_at.is_not(None), pb.RUN_STATE_RELEASED),
            (Run.last_request_at > lately, pb.RUN_STATE_RUNNING),
            (sampled, pb.RUN_STATE_RUNNING),
            else_=pb.RUN_STATE_IDLE,
        )
        """A run's state as an SQL expression, so that queries can filter and count by state."""

    def describe(self, which: ColumnElement[bool]) -> dict[str, pb.Run]:
        """The live fields of the runs that match: their state and progress, and what they wait for."""
        described = progress_of(self._session, which)
        for id_, state in self._session.execute(select(Run.id, self.state).where(which)).all():
            run = described[id_]
            run.state = state
            if backlog := self.backlogs.get(id_):
                waiting = {"waiting_for": backlog.waiting_for, "waiting_since": timestamp(backlog.since)}
                run.MergeFrom(pb.Run(pending_operations=backlog.operations, **waiting))  # type: ignore[arg-type]
        return described


def _backlogs(session: Session, workers: Workers, which: ColumnElement[bool]) -> dict[str, Backlog]:
    totals = func.count(), func.sum(Operation.tokens), func.min(Operation.created_at)
    query = (
        select(Run.id, Run.base_model, Run.worker_id, *totals, func.max(Operation.error_message))
        .where(Operation.run_id == Run.id, Operation.status == Status.PENDING, which)
        .group_by(Run.id)
    )
    sampling = (
        select(Run.id, Run.base_model, Run.worker_id, literal(0), literal(0), func.min(Sampler.open_since), null())
        .where(Sampler.run_id == Run.id, Sampler.open_until > time.time())
        .where((Run.released_at.is_(None) & which).is_(true()), Sampler.open_since > 0)
        .group_by(Run.id)
    )
    rows: list[Any] = [*session.execute(sampling), *session.execute(query)]
    if not rows:
        return {}
    health, backlogs = Health(session, workers), {}
    for id_, model, worker_id, count, tokens, since, delay in rows:
        cause = health.obstacle(model, worker_id, WorkerRole.TRAIN if count else WorkerRole.SAMPLE) or delay
        reason = cause or f"the worker for {model} to {'compute it' if count else 'generate its samples'}"
        backlogs[id_] = Backlog(model, count, int(tokens), since, reason, stuck=bool(cause))
    return backlogs
