"""Listing workers with their load and health, and draining a worker."""

from dataclasses import asdict

from google.protobuf.json_format import ParseDict
from sqlalchemy import select
from sqlalchemy.orm import Session

from tinsmith.errors import NotFoundError
from tinsmith.protocol.wire import show
from tinsmith.v1 import admin_pb2 as pb
from tinsmith_store.database import Database
from tinsmith_store.tables import Worker, WorkerState
from tinsmith_store.workers import reports, roster
from tinsmith_store.workers.reports import Report

from .common import threaded, timestamp
from .tenancy import audit
from .tenancy.access import Caller

MUTE_SECONDS = 3 * reports.LONGEST_PAUSE_SECONDS
HUNG_SECONDS = 600
"""A pass that takes longer is reported as possibly hung. The limit allows for long sequences on a slow CPU."""


class Fleet:
    def __init__(self, db: Database) -> None:
        self._db = db

    @threaded
    def list(self, caller: Caller, request: pb.ListWorkersRequest) -> pb.ListWorkersResponse:
        caller.require_operator("list workers")
        with self._db.read() as session:
            return pb.ListWorkersResponse(workers=describe_workers(session))

    @threaded
    def drain(self, caller: Caller, request: pb.DrainWorkerRequest) -> pb.DrainWorkerResponse:
        """Set the worker's `drain_asked` flag, which the worker reads at its next sweep."""
        caller.require_operator("drain workers")
        with self._db.write() as session:
            present = select(Worker).where(Worker.id == request.worker_id, roster.PRESENT)
            if (worker := session.scalar(present.with_for_update())) is None:
                raise NotFoundError(f"there is no worker {show(request.worker_id)}")
            if not worker.drain_asked:
                worker.drain_asked = True
                audit.record_own(session, caller, "worker.drain", worker.id)
        return pb.DrainWorkerResponse()


def describe_workers(session: Session) -> list[pb.Worker]:
    runs, latest = roster.run_counts(session), reports.latest(session)
    asked = set(session.scalars(select(Worker.id).where(roster.PRESENT, Worker.drain_asked)))
    return [
        pb.Worker(
            id=member.id,
            base_model=member.base_model,
            state="silent" if member.silent else WorkerState.DRAINING if member.id in asked else member.state,
            role=member.role,
            ranks=member.ranks,
            runs=runs.get(member.id, 0),
            start_time=timestamp(member.started_at),
            load=_load(*latest[member.id]) if member.id in latest else None,
            engine=_engine(latest[member.id][0]) if member.id in latest else None,
        )
        for member in roster.members(session)
    ]


def ailment(pass_seconds: float, age_seconds: float) -> str | None:
    """Describe a worker that seems frozen or hung, judging by its latest report.

    Leases are not enough: they do not detect a hung device, and an embedded worker has no lease.
    """
    if age_seconds > MUTE_SECONDS:
        return f"has not reported for {age_seconds:.0f} s, and may be frozen"
    if pass_seconds > HUNG_SECONDS:
        return f"has been in one pass for {pass_seconds / 60:.0f} minutes, and may have hung"
    return None


def _load(report: Report, age_seconds: float) -> pb.WorkerLoad:
    readings = asdict(report)
    del readings["engine"]
    return pb.WorkerLoad(open_samples=sum(readings.pop("samples").values()), age_seconds=age_seconds, **readings)


def _engine(report: Report) -> pb.WorkerEngine | None:
    """During an upgrade, a worker of another release may report no such fields, or more."""
    return ParseDict(report.engine, pb.WorkerEngine(), ignore_unknown_fields=True) if report.engine else None
