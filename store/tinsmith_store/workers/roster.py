"""The workers' rows: joining, renewing and losing a lease, and which worker a run is placed on."""

import os
import re
import secrets
import socket
from typing import NamedTuple

from sqlalchemy import ColumnElement, bindparam, func, literal_column, or_, select, union, update
from sqlalchemy.orm import Session

from tinsmith.errors import TinsmithError

from ..database import Database
from ..database.dialects import Now, upsert
from ..database.statement import Direct, Statement
from ..tables import Model, Operation, Recovery, Run, Sampler, Status, Worker, WorkerRole, WorkerState

MAX_ATTEMPTS = 3
"""Work that has killed this many workers while it ran alone is failed."""

DIED, DRAINED = "died", "drained"

# The states are written into the SQL as literals, since a `Statement` cannot bind a list.
_PRESENT_STATES = WorkerState.LOADING, WorkerState.READY, WorkerState.DRAINING
PRESENT = Worker.state.in_([literal_column(f"'{state}'") for state in _PRESENT_STATES])
"""True even after the lease has expired: a worker keeps its runs until it is declared dead."""

FAILED = (Worker.state == WorkerState.DEAD) | Worker.load_error.is_not(None)

UNPLACED = or_(Run.worker_id.is_(None), Run.worker_id.not_in(select(Worker.id).where(PRESENT)))

PENDING = select(Operation.run_id).where(Operation.status == Status.PENDING)
UNSTORED = select(Sampler.run_id).where(Sampler.blob.is_(None))
WITH_WORK = union(PENDING, UNSTORED)

_MODEL = select(Model.name).where(Model.name == bindparam("model"))
_LOCK, _LOCK_IF_FREE = Statement(_MODEL.with_for_update()), Statement(_MODEL.with_for_update(skip_locked=True))
_RENEW = Statement(
    update(Worker)
    .where(Worker.id == bindparam("worker"), PRESENT)
    .values(state=bindparam("new_state"), expires_at=Now() + bindparam("seconds"))
    .returning(Worker.base_model)
)
_MEMBERS = Statement(
    select(Worker.id, Worker.base_model, Worker.state, (Worker.expires_at < Now()).label("silent"))
    .add_columns(Worker.started_at, Worker.role, Worker.ranks)
    .where(PRESENT)
    .order_by(Worker.id)
)


class OtherBaseError(TinsmithError):
    """A worker's model is not the one that the service knows by its name."""


class Member(NamedTuple):
    id: str
    base_model: str
    state: str
    silent: bool
    """Its lease has run out."""
    started_at: float
    role: str
    ranks: int


class Offer(NamedTuple):
    """What a worker brings to the service."""

    base_model: str
    role: WorkerRole = WorkerRole.BOTH
    ranks: int = 1


def new_address() -> str:
    """A name for this process's queue."""
    return f"{re.sub(r'[^A-Za-z0-9-]', '-', socket.gethostname())}-{os.getpid()}-{secrets.token_hex(4)}"


def address_of(worker_id: str) -> str:
    """A worker that was taken for dead joins again under a new id, with the same queue."""
    return worker_id.rpartition(".")[0]


def new_id(address: str) -> str:
    return f"{address}.{secrets.token_hex(4)}"


def join(
    db: Database, worker_id: str, offer: Offer, state: WorkerState, lease_seconds: float, base_id: str | None = None
) -> None:
    """Register a worker. `base_id` is the identity of its model, if it has already loaded one."""
    columns = {"id": worker_id, "state": state, "expires_at": Now() + lease_seconds, **offer._asdict()}
    with db.write() as session:
        session.execute(upsert(db.engine.dialect, Worker).values(columns).on_conflict_do_nothing())
        if base_id:
            require_base(session, offer.base_model, base_id)


def renew(db: Database, worker_id: str, state: WorkerState, lease_seconds: float, base_id: str | None = None) -> bool:
    """False if the worker has been declared dead."""
    terms = {"worker": worker_id, "new_state": state, "seconds": float(lease_seconds)}
    if not base_id:
        return bool(db.write_one(_RENEW, **terms))
    with db.write() as session:
        if renewed := _RENEW.first(session, **terms):
            require_base(session, renewed.base_model, base_id)
    return renewed is not None


def require_base(session: Session, base_model: str, base_id: str) -> None:
    """Raise if the model's identity is no longer `base_id`.

    This locks the model's row, so a concurrent change of identity either sees this worker or is seen by it.
    """
    identity = session.scalar(select(Model.identity).where(Model.name == base_model).with_for_update())
    if identity and identity["id"] != base_id:
        raise OtherBaseError(
            f"since this worker loaded it, its identity has changed from {base_id} to {identity['id']}"
        )


def set_alone(db: Database, worker_id: str, work: str | None) -> None:
    with db.write() as session:
        session.execute(update(Worker).where(Worker.id == worker_id, PRESENT).values(alone=work))


def free_runs(db: Database, worker_id: str) -> None:
    with db.write() as session:
        _free_runs(session, worker_id, DRAINED)


def leave(db: Database, worker_id: str, load_error: str | None = None) -> None:
    with db.write() as session:
        if worker := session.scalar(select(Worker).where(Worker.id == worker_id, PRESENT).with_for_update()):
            worker.load_error = load_error
            _remove(session, worker, WorkerState.LEFT)


def reap(db: Database, which: ColumnElement[bool]) -> list[str]:
    """Declare workers dead, which frees their runs and shuts them out. Returns their ids."""
    with db.read() as session:
        candidates = list(session.scalars(select(Worker.id).where(PRESENT, which)))
    reaped = []
    for id_ in candidates:
        with db.write() as session:
            still = select(Worker).where(Worker.id == id_, PRESENT, which).with_for_update(skip_locked=True)
            if worker := session.scalar(still):
                _blame(session, worker, _remove(session, worker, WorkerState.DEAD))
                reaped.append(id_)
    return reaped


def reap_peers(db: Database, base_model: str, worker_id: str, only_silent: bool) -> list[str]:
    peers = (Worker.base_model == base_model) & (Worker.id != worker_id)
    return reap(db, peers & silent_for(0) if only_silent else peers)


def silent_for(seconds: float) -> ColumnElement[bool]:
    return Worker.expires_at < Now() - seconds


def members(via: Direct | Session) -> list[Member]:
    return [Member(*row) for row in _MEMBERS.run(via)]


def run_counts(session: Session) -> dict[str | None, int]:
    counts = select(Run.worker_id, func.count()).where(Run.worker_id.is_not(None)).group_by(Run.worker_id)
    return dict(session.execute(counts).all())


def holder(session: Session, run: Run) -> str | None:
    """A run stays with its worker for as long as that is present."""
    return run.worker_id and session.scalar(select(Worker.id).where(Worker.id == run.worker_id, PRESENT))


def lock_placements(session: Session, base_model: str, wait: bool = True) -> bool:
    """Lock the model's row, so that concurrent placements see each other's load.

    Lock the run only afterwards, or the run's client would also wait for this lock.
    """
    return bool((_LOCK if wait else _LOCK_IF_FREE).run(session, model=base_model))


def place(session: Session, run: Run, asker: str) -> str | None:
    """After `lock_placements`, give the run to the training worker with the fewest runs. `asker` wins a tie."""
    ready = Worker.base_model == run.base_model, Worker.state == WorkerState.READY, ~silent_for(0)
    trainers = select(Worker.id).where(*ready, Worker.role != WorkerRole.SAMPLE)
    load = select(func.count()).where(Run.worker_id == Worker.id).scalar_subquery()
    run.worker_id = session.scalar(trainers.order_by(load, Worker.id != asker).limit(1))
    return run.worker_id


def take_away(session: Session, run: Run, cause: str) -> None:
    """Take the run from its worker, and raise the fencing number to shut that worker out."""
    if run.released_at is None:
        session.add(Recovery(run_id=run.id, fence=run.fence + 1, cause=cause, from_worker=run.worker_id or ""))
    run.worker_id, run.fence = None, run.fence + 1


def note_arrival(session: Session, run: Run) -> int | None:
    """Complete the run's recovery record, if it has one, and return how many operations the new worker replays."""
    ended = Operation.run_id == run.id, Operation.position > run.state_position, Operation.status != Status.PENDING
    arrival = update(Recovery).where(Recovery.run_id == run.id, Recovery.to_worker.is_(None))
    replayed = select(func.count()).where(*ended).scalar_subquery()
    arrival = arrival.values(to_worker=run.worker_id, replayed_operations=replayed)
    return session.scalar(arrival.returning(Recovery.replayed_operations))


def _remove(session: Session, worker: Worker, state: WorkerState) -> list[Run]:
    worker.state, worker.expires_at = state, Now()
    return _free_runs(session, worker.id, DIED if state == WorkerState.DEAD else DRAINED)


def _free_runs(session: Session, worker_id: str, cause: str) -> list[Run]:
    held = select(Run).where(Run.worker_id == worker_id).order_by(Run.id).with_for_update(key_share=True)
    runs = list(session.scalars(held))
    for run in runs:
        take_away(session, run, cause)
    return runs


def _blame(session: Session, worker: Worker, runs: list[Run]) -> None:
    """Count a worker's death against the work that it ran alone, or else against all its runs that had work."""
    with_work = set(session.scalars(WITH_WORK))
    for run in runs:
        run.deaths += worker.alone is None and run.id in with_work
        run.replay_attempts += worker.alone == run.id
    session.execute(update(Operation).where(Operation.id == worker.alone).values(attempts=Operation.attempts + 1))
