"""Listing workers with their load and health, and draining a worker."""

from dataclasses import asdict
from typing import NamedTuple

from google.protobuf.json_format import ParseDict
from sqlalchemy import select
from sqlalchemy.orm import Session

from tinsmith.errors import NotFoundError
from tinsmith.protocol.wire import show
from tinsmith.v1 import admin_pb2 as pb
from tinsmith_store.database import Database
from tinsmith_store.messaging import messages
from tinsmith_store.tables import Worker, WorkerRole, WorkerState
from tinsmith_store.workers import reports, roster
from tinsmith_store.workers.reports import Report

from .common import threaded, timestamp
from .deployment import Workers
from .tenancy import audit
from .tenancy.access import Caller

SILENT_SECONDS = 10
"""A worker that has not reported for this long has missed two reports."""
HUNG_SECONDS = 600
"""A pass that takes longer is reported as possibly hung. The limit allows for long sequences on a slow CPU."""


class Fleet:
    def __init__(self, db: Database, workers: Workers) -> None:
        self._db, self._workers = db, workers

    @threaded
    def list(self, caller: Caller, request: pb.ListWorkersRequest) -> pb.ListWorkersResponse:
        caller.require_operator("list workers")
        with self._db.read() as session:
            return pb.ListWorkersResponse(workers=describe_workers(session))

    async def drain(self, caller: Caller, request: pb.DrainWorkerRequest) -> pb.DrainWorkerResponse:
        """Set the worker's `drain_asked` flag, and have the worker sweep, which reads it."""
        caller.require_operator("drain workers")
        self._workers.tell(await self._ask_to_drain(caller, request), request.worker_id, messages.Sweep())
        return pb.DrainWorkerResponse()

    @threaded
    def _ask_to_drain(self, caller: Caller, request: pb.DrainWorkerRequest) -> str:
        """Returns the worker's model."""
        with self._db.write() as session:
            present = select(Worker).where(Worker.id == request.worker_id, roster.PRESENT)
            if (worker := session.scalar(present.with_for_update())) is None:
                raise NotFoundError(f"there is no worker {show(request.worker_id)}")
            if not worker.drain_asked:
                worker.drain_asked = True
                audit.record_own(session, caller, "worker.drain", worker.id)
        return worker.base_model


class Ailment(NamedTuple):
    state: str
    words: str


class Health:
    """What holds work up, as one database session sees it. Unlike `Workers`, it knows of frozen and hung workers."""

    def __init__(self, session: Session, workers: Workers) -> None:
        self._workers = workers
        judged = ((id_, _ailment(*latest)) for id_, latest in reports.latest(session).items())
        self.ailments = {id_: ailment.words for id_, ailment in judged if ailment}
        """By worker id."""
        self._members = roster.members(session) if self.ailments else []

    def obstacle(self, model: str, worker_id: str | None = None, role: WorkerRole | None = None) -> str | None:
        """Like `Workers.obstacle`."""
        if obstacle := self._workers.obstacle(model, worker_id, role):
            return obstacle
        if worker_id in self.ailments:
            return f"its worker, which {self.ailments[worker_id]}"
        loaded = (each for each in self._members if each.base_model == model and each.state != WorkerState.LOADING)
        able = [each.id for each in loaded if role is None or each.role in (role, WorkerRole.BOTH)]
        ailing = [id_ for id_ in able if id_ in self.ailments]
        # Samples are spread over the workers, so one is enough to hold some up. Other work can go to any that is well.
        if ailing and (role == WorkerRole.SAMPLE or ailing == able):
            return f"{'a' if len(able) > 1 else 'the'} worker for {model}, which {self.ailments[ailing[0]]}"
        return None


def describe_workers(session: Session) -> list[pb.Worker]:
    runs, latest = roster.run_counts(session), reports.latest(session)
    asked = set(session.scalars(select(Worker.id).where(roster.PRESENT, Worker.drain_asked)))

    def state(member: roster.Member) -> str:
        if member.silent:
            return "silent"
        if member.id in latest and (ailment := _ailment(*latest[member.id])):
            return ailment.state
        return WorkerState.DRAINING if member.id in asked else member.state

    return [
        pb.Worker(
            id=member.id,
            base_model=member.base_model,
            state=state(member),
            role=member.role,
            ranks=member.ranks,
            runs=runs.get(member.id, 0),
            start_time=timestamp(member.started_at),
            load=_load(*latest[member.id]) if member.id in latest else None,
            engine=_engine(latest[member.id][0]) if member.id in latest else None,
        )
        for member in roster.members(session)
    ]


def _ailment(report: Report, age_seconds: float) -> Ailment | None:
    """Describe a worker that seems frozen or hung, judging by its latest report.

    Leases are not enough: they do not detect a hung device, and an embedded worker has no lease.
    """
    if age_seconds > SILENT_SECONDS:
        return Ailment("silent", f"has not reported for {age_seconds:.0f} s, and may be frozen or dead")
    if report.pass_seconds > HUNG_SECONDS:
        return Ailment("hung", f"has been in one pass for {report.pass_seconds / 60:.0f} minutes, and may have hung")
    return None


def _load(report: Report, age_seconds: float) -> pb.WorkerLoad:
    readings = {name: value for name, value in asdict(report).items() if not name.startswith(("engine", "vllm_"))}
    return pb.WorkerLoad(open_samples=sum(readings.pop("samples").values()), age_seconds=age_seconds, **readings)


def _engine(report: Report) -> pb.WorkerEngine | None:
    """During an upgrade, a worker of another release may report no such fields, or more."""
    return ParseDict(report.engine, pb.WorkerEngine(), ignore_unknown_fields=True) if report.engine else None
