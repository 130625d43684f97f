"""Adding and removing base models while the service runs."""

from functools import partial

from google.protobuf.json_format import MessageToDict
from sqlalchemy import or_, select
from sqlalchemy.orm import Session

from tinsmith.errors import BadRequestError, ConflictError, RequestCancelledError
from tinsmith.protocol.wire import is_checkpoint, show
from tinsmith.v1 import admin_pb2 as pb
from tinsmith_store.database import Database
from tinsmith_store.runs import journal
from tinsmith_store.tables import Job, Model, Run

from .common import threaded
from .deployment import ModelHost, Workers
from .fleet import Health
from .sampling.requests import Sampling
from .tenancy import audit
from .tenancy.access import Caller


class Hosting:
    def __init__(self, db: Database, workers: Workers, sampling: Sampling, host: ModelHost | None) -> None:
        """A cluster has no `host`, since its workers bring their own models."""
        self._db, self._workers, self._sampling, self._host = db, workers, sampling, host

    async def list(self, caller: Caller, request: pb.ListModelStatesRequest) -> pb.ListModelStatesResponse:
        states = await self._states()
        for held in self._host.states() if self._host else ():
            if not caller.is_operator:
                held.ClearField("options")
            if caller.is_operator or held.name in states:
                states.setdefault(held.name, pb.ModelState()).MergeFrom(held)
        lengths = await self._context_lengths()
        for name, state in states.items():
            state.context_length = lengths.get(name, 0)
        return pb.ListModelStatesResponse(models=states.values())

    async def add(self, caller: Caller, request: pb.AddModelRequest) -> pb.AddModelResponse:
        caller.require_operator("add models")
        name, options = request.name, MessageToDict(request.options, preserving_proto_field_name=True)
        if self._host is None:
            raise BadRequestError(
                "in a cluster, workers bring their models: start one with `tinsmith worker --model NAME`. "
                "An API that was started with --model offers only the models that it names"
            )
        if not name.strip() or not name.isprintable() or is_checkpoint(name):
            raise BadRequestError(f"name is {show(name)}; it must be a hub id, or a folder on the service's machine")
        await self._host.add(name, options, partial(_record_add, caller, name, options))
        listed = await self.list(caller, pb.ListModelStatesRequest())
        return pb.AddModelResponse(model=next((each for each in listed.models if each.name == name), None))

    async def remove(self, caller: Caller, request: pb.RemoveModelRequest) -> pb.RemoveModelResponse:
        caller.require_operator("remove models")
        if self._host is None:
            raise BadRequestError(
                "in a cluster, workers bring their models: drain each of this model's workers with "
                "`tinsmith workers drain ID`, and start the APIs with --model for the models that stay on offer"
            )
        if not request.force and self._host.has(request.name):
            await self._require_idle(request.name)
        named = await self._host.remove(request.name, partial(_settle_removal, caller, request))
        return pb.RemoveModelResponse(named_at_start=named)

    @threaded
    def _states(self) -> dict[str, pb.ModelState]:
        with self._db.read() as session:
            health = Health(session, self._workers)
        obstacles = {name: health.obstacle(name) for name in self._workers.models}
        return {
            name: pb.ModelState(name=name, state="waiting" if obstacle else "ready", reason=obstacle or "")
            for name, obstacle in obstacles.items()
        }

    async def _require_idle(self, name: str) -> None:
        runs, jobs = await self._open_runs(name), await self._open_jobs(name)
        work = [f"open runs ({len(runs)}, such as {runs[0]})"] if runs else []
        work += [f"jobs ({len(jobs)}, such as {jobs[0]})"] if jobs else []
        work += ["open samples"] if self._sampling.open_tokens[name] else []
        if work:
            raise ConflictError(
                f"{name} has {' and '.join(work)}; wait for them to end, or remove it with --force, "
                "which keeps the runs and fails the calls that have not ended"
            )

    @threaded
    def _open_runs(self, name: str) -> tuple[str, ...]:
        """A loop between two steps has no call waiting, so a run counts until it is released, as for `open_runs`."""
        is_open = Run.deleted_at.is_(None), or_(Run.released_at.is_(None), journal.HAS_PENDING)
        query = select(Run.id).where(Run.base_model == name, *is_open).order_by(Run.last_request_at.desc())
        with self._db.read() as session:
            return tuple(session.scalars(query))

    @threaded
    def _open_jobs(self, name: str) -> tuple[str, ...]:
        with self._db.read() as session:
            jobs = session.execute(select(Job.id, Job.base_models).where(Job.ended_at.is_(None)))
            return tuple(job_id for job_id, base_models in jobs if name in base_models)

    @threaded
    def _context_lengths(self) -> dict[str, int]:
        with self._db.read() as session:
            return dict(session.execute(select(Model.name, Model.context_length)).all())


def _record_add(caller: Caller, name: str, options: dict[str, object], session: Session) -> None:
    audit.record_own(session, caller, "model.add", name, **options)


def _settle_removal(caller: Caller, request: pb.RemoveModelRequest, session: Session) -> None:
    """Cancel the operations that the worker left, so that no call which has failed takes effect later."""
    error = RequestCancelledError(
        f"an operator removed the base model {request.name}, so this call had no effect; "
        "the run is kept, and can go on once the model is added again"
    )
    waiting = select(Run).where(Run.base_model == request.name, journal.HAS_PENDING).with_for_update()
    count = sum(journal.cancel(session, run, None, error) for run in session.scalars(waiting).all())
    audit.record_own(session, caller, "model.remove", request.name, force=request.force, cancelled_operations=count)
