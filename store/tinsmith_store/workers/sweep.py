"""The queries of a worker's sweep, which finds what no message has announced."""

from typing import NamedTuple

from sqlalchemy import bindparam, exists, func, or_, select, true

from ..database import Database
from ..database.dialects import Now
from ..database.statement import Statement
from ..tables import Operation, Run, Sampler, Worker, WorkerRole, WorkerState
from . import roster

PLACED_TOGETHER = 16
"""Runs placed in one transaction. It is kept small, since a run's client cannot append during the placement."""

_WORKER, _MODEL = bindparam("worker", type_=Worker.id.type), bindparam("model", type_=Worker.base_model.type)
_WORK = roster.PENDING.where(Operation.run_id == Run.id), roster.UNSTORED.where(Sampler.run_id == Run.id)
_PEERS = Worker.base_model == _MODEL, roster.PRESENT
_WITH_WORK = roster.WITH_WORK.subquery()
_HELD = Run.worker_id.is_not(None), Run.worker_id.in_(select(Worker.id).where(roster.PRESENT)).is_(true())
# This query has no joins, only sets that PostgreSQL hashes. Just after many runs arrive, the planner's statistics are
# stale, and it would choose a nested loop over every run and every operation.
_ORPHANS = select(_WITH_WORK.c.run_id).where(
    _WITH_WORK.c.run_id.not_in(select(Run.id).where(*_HELD)),
    select(Run.base_model).where(Run.id == _WITH_WORK.c.run_id).scalar_subquery() == _MODEL,
)
# COUNT and not EXISTS: the plan for EXISTS expects an early match, and orphans are rare.
_COUNT_ORPHANS = Statement(
    _ORPHANS.with_only_columns(func.count().label("orphans")).select_from(_WITH_WORK), replan=True
)
_SWEEPING = select(Worker.id).where(*_PEERS, Worker.state != WorkerState.LOADING, Worker.expires_at >= Now())
_OLDEST = _SWEEPING.order_by(Worker.started_at, Worker.id).limit(1).scalar_subquery()
_NEWEST = _SWEEPING.order_by(Worker.started_at.desc(), Worker.id.desc()).limit(1).scalar_subquery()
_OUTLOOK = Statement(
    select(
        exists().where(Worker.id == _WORKER, Worker.drain_asked).label("drain_asked"),
        exists().where(*_PEERS, Worker.role != WorkerRole.BOTH).label("split_roles"),
        or_(_OLDEST == _WORKER, _NEWEST == _WORKER).label("lookout"),
        select(func.min(Worker.expires_at) - Now()).where(*_PEERS).label("lease_left"),
    )
)
_HAS_WORK = or_(*(work.exists() for work in _WORK)).label("has_work")
_OWN = Statement(select(Run.id, Run.fence, _HAS_WORK).where(Run.worker_id == _WORKER), replan=True)


class Outlook(NamedTuple):
    drain_asked: bool
    split_roles: bool
    """One of the model's workers only trains or only samples."""
    lookout: bool
    """This worker is the model's oldest or its newest, two that seldom fail together. They search for orphans."""
    lease_left: float
    """Seconds until the first lease of the model's workers runs out, unless it is renewed. Negative if one has."""


def outlook(db: Database, worker_id: str, base_model: str) -> Outlook:
    with db.direct() as direct:
        [row] = _OUTLOOK.run(direct, worker=worker_id, model=base_model)
    return Outlook(bool(row.drain_asked), bool(row.split_roles), bool(row.lookout), row.lease_left or 0)


def has_orphans(db: Database, base_model: str) -> bool:
    """Whether a run of the model has work and no worker. The cost grows with the number of runs in the cluster."""
    with db.direct() as direct:
        return _COUNT_ORPHANS.run(direct, model=base_model) != [(0,)]


def own_runs(db: Database, worker_id: str) -> dict[str, tuple[int, bool]]:
    """For each run on this worker: its fencing number, and whether it has work."""
    with db.direct() as direct:
        return {run_id: (fence, bool(work)) for run_id, fence, work in _OWN.run(direct, worker=worker_id)}


def place_orphans(db: Database, asker: str, base_model: str) -> dict[str, str]:
    """Place some of the runs that have work but no worker. Returns the new worker of each, by run id.

    Several workers find the same orphans at once, so this waits for no lock: whoever holds it is doing the job.
    """
    with db.write() as session:
        if not roster.lock_placements(session, base_model, wait=False):
            return {}
        ids = session.scalars(_ORPHANS.limit(PLACED_TOGETHER), {"model": base_model}).all()
        free = select(Run).where(Run.id.in_(ids), Run.deleted_at.is_(None))
        runs = session.scalars(free.with_for_update(key_share=True, skip_locked=True)).all()
        return {run.id: worker_id for run in runs if (worker_id := roster.place(session, run, asker))}
