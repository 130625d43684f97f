"""Creating, attaching to, recording, listing, releasing and deleting runs."""

import logging
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence

from sqlalchemy import ColumnElement, Select, func, select, true
from sqlalchemy.orm import Session, aliased

from tinsmith.errors import BadRequestError, ConflictError
from tinsmith.v1 import runs_pb2
from tinsmith.v1 import service_pb2 as pb
from tinsmith.v1.text_pb2 import ChatFormat
from tinsmith_store.database import Database
from tinsmith_store.messaging import messages
from tinsmith_store.process.settings import IdleSettings
from tinsmith_store.runs import journal
from tinsmith_store.storage import garbage, quota
from tinsmith_store.tables import Checkpoint, Model, Run, Tenant

from ..catalog.anatomy import Anatomy
from ..catalog.chat_formats import format_of, remember
from ..catalog.checkpoints import describe_checkpoint, find_usable
from ..catalog.models import Models
from ..catalog.records import record_of, series_of
from ..common import MAX_PAGE, fingerprint, paged, threaded, timestamp
from ..deployment import Workers
from ..tenancy import audit
from ..tenancy.access import Caller
from ..tenancy.ownership import Whereabouts, earlier_run, find_overseen_run, find_run, find_tenant, new_run_id, overseen
from ..tenancy.quotas import QuotaCheck
from ..text import Texts
from ..validation.checks import check_metadata, check_request, check_request_id, check_text, in_range
from ..validation.training import complete_lora
from . import records
from .activity import Activity
from .lora import fit_lora
from .progress import progress_of
from .search import having_words, one_of

logger = logging.getLogger(__name__)

_Newest = Mapping[tuple[str, str], Checkpoint]
"""The newest checkpoints, by their run's id and their kind."""


class Runs:
    def __init__(self, db: Database, models: Models, texts: Texts, workers: Workers, idle: IdleSettings) -> None:
        self._db, self._models, self._texts, self._workers, self._idle = db, models, texts, workers, idle

    async def create(
        self, caller: Caller, request: pb.CreateRunRequest, run_id: str = "", session_id: str | None = None
    ) -> pb.CreateRunResponse:
        """Create a run.

        A session passes `run_id`, since its client predicts the id. That id must be one that no other tenant can be
        given.
        """
        caller.require_member("create runs")
        check_request_id(request.request_id)
        check_metadata(request.user_metadata)
        chat_format = None
        # A repeated request must find its run even if the starting checkpoint has since been deleted.
        if request.HasField("chat_format") and not await self._is_repeat(caller, request):
            base_model, remembered = request.base_model, None
            if request.state_path:
                base_model, remembered = await self._texts.remembered(caller, request.state_path, base_model)
            chat_format = await self._texts.format_for_run(caller, base_model, remembered, request.chat_format)
        return await self._create(caller, request, run_id, session_id, chat_format)

    @threaded
    def _is_repeat(self, caller: Caller, request: pb.CreateRunRequest) -> bool:
        with self._db.write() as session:
            return earlier_run(session, caller, request.request_id) is not None

    @threaded
    def _create(
        self,
        caller: Caller,
        request: pb.CreateRunRequest,
        run_id: str,
        session_id: str | None,
        chat_format: ChatFormat | None,
    ) -> pb.CreateRunResponse:
        with self._db.write() as session:
            if (run := earlier_run(session, caller, request.request_id, fingerprint(request))) is None:
                if request.state_path:
                    run = _continued(session, caller, request)
                    self._models.require(session, run.base_model)
                else:
                    run = self._fresh(session, request)
                run.id, run.tenant_id, run.key_id = run_id or new_run_id(), caller.tenant_id, caller.key_id
                run.request_id = run.writer_id = request.request_id
                run.session_id, run.job_id = session_id, caller.job_id
                remember(run, chat_format)
                run.request_sha256, run.user_metadata = fingerprint(request), dict(request.user_metadata)
                if records.is_label(name := request.user_metadata.get("name", "")):
                    run.name = name or None
                QuotaCheck(session, caller, self._idle).open_run(run.id)
                quota.require_room(session, caller.tenant_id, run.state_bytes or 1)
                session.add(run)
                audit.record_own(session, caller, "run.create", run.id, base_model=run.base_model)
                session.flush()
                logger.info("a run of %s starts", run.base_model, extra={"fields": {"run_id": run.id}})
                # Skip `_describe`'s queries: a new run has no history, and the tenant is locked until the commit.
                described = _facts(run, caller.tenant_name, {})
                described.state = runs_pb2.RUN_STATE_RUNNING
                records.explain(described, run, own=True)
                return pb.CreateRunResponse(run=described, epoch=1, chat_format=format_of(run))
            return pb.CreateRunResponse(run=self._describe(session, caller, run), epoch=1, chat_format=format_of(run))

    def _fresh(self, session: Session, request: pb.CreateRunRequest) -> Run:
        if request.with_optimizer:
            raise BadRequestError("with_optimizer needs a state_path")
        complete_lora(request.lora)  # Bad settings are refused even while the model is loading.
        name = self._models.require(session, request.base_model).name
        lora = fit_lora(request.lora, Anatomy.of(session.get_one(Model, name)))
        seed = request.lora.seed if request.lora.HasField("seed") else secrets.randbits(63)
        return Run(base_model=name, lora=lora, seed=seed)

    @threaded
    def attach(self, caller: Caller, request: pb.AttachRunRequest) -> pb.AttachRunResponse:
        caller.require_member("attach to runs")
        check_request_id(request.request_id)
        with self._db.write() as session:
            run = find_run(session, caller, request.run_id, for_update=True)
            self._models.require(session, run.base_model)
            if run.writer_id != request.request_id:
                if run.released_at is not None:
                    QuotaCheck(session, caller, self._idle).open_run(run.id)
                audit.record_own(session, caller, "run.attach", run.id)
            journal.attach(session, run, request.request_id)
            described = self._describe(session, caller, run)
            return pb.AttachRunResponse(run=described, epoch=run.epoch, chat_format=format_of(run))

    @threaded
    def get(self, caller: Caller, request: pb.GetRunRequest) -> pb.GetRunResponse:
        with self._db.read() as session:
            run = find_overseen_run(session, caller, request.run_id)
            return pb.GetRunResponse(run=self._describe(session, caller, run), chat_format=format_of(run))

    @threaded
    def get_many(self, caller: Caller, run_ids: Sequence[str]) -> Sequence[runs_pb2.Run]:
        """Those of these runs that exist and that the caller may see, without their checkpoints."""
        in_range("the number of runs", len(run_ids), 0, MAX_PAGE)
        for run_id in run_ids:
            check_text("the run's id", run_id)
        which = overseen(caller) & Run.id.in_(run_ids)
        with self._db.read() as session:
            runs = session.scalars(select(Run).where(which)).all()
            return _describe_runs(session, caller, Activity(session, self._workers, which), runs, newest={})

    @threaded
    def list(self, caller: Caller, request: pb.ListRunsRequest) -> pb.ListRunsResponse:
        with self._db.read() as session:
            activity = Activity(session, self._workers, overseen(caller))
            runs, cursor = paged(session, _matching(session, caller, request, activity), request.page)
            return pb.ListRunsResponse(runs=describe_runs(session, caller, activity, runs), cursor=cursor)

    @threaded
    def list_all(self, caller: Caller, request: pb.ListRunsRequest) -> Sequence[runs_pb2.Run]:
        """Every run that matches, whatever the request's page, and without its checkpoints."""
        check_request(request)
        with self._db.read() as session:
            activity = Activity(session, self._workers, overseen(caller))
            runs = session.scalars(_matching(session, caller, request, activity)).all()
            return _describe_runs(session, caller, activity, runs, newest={})

    @threaded
    def record(self, caller: Caller, request: runs_pb2.RecordRunRequest) -> runs_pb2.RecordRunResponse:
        caller.require_member("record runs")
        records.check_record(request.record)
        with self._db.write() as session:
            run = find_run(session, caller, request.run_id, for_update=True)
            if request.epoch not in (0, run.epoch):
                raise ConflictError(f"another client has attached to run {run.id}")
            # Its work begins now, so a run that was released while it waited must not read as interrupted.
            if run.released_at is not None and run.cancelled_at is None:
                QuotaCheck(session, caller, self._idle).open_run(run.id)
                run.released_at = None
            run.last_request_at = time.time()
            records.begin(run, request.record, progress_of(session, Run.id == run.id)[run.id].steps)
            return runs_pb2.RecordRunResponse(record=record_of(run))

    @threaded
    def record_ending(self, caller: Caller, request: runs_pb2.RecordEndingRequest) -> runs_pb2.RecordEndingResponse:
        caller.require_member("record runs")
        records.check_ending(request)
        with self._db.write() as session:
            run = find_run(session, caller, request.run_id, for_update=True)
            if request.epoch in (0, run.epoch):
                records.end(run, request)
        return runs_pb2.RecordEndingResponse()

    @threaded
    def release(self, caller: Caller, request: pb.ReleaseRunRequest) -> pb.ReleaseRunResponse:
        caller.require_member("release runs")
        with self._db.write() as session:
            run = find_run(session, caller, request.run_id, for_update=True)
            if run.released_at is None and request.epoch in (0, run.epoch):
                run.released_at = time.time()
        return pb.ReleaseRunResponse()

    async def delete(self, caller: Caller, request: pb.DeleteRunRequest) -> pb.DeleteRunResponse:
        caller.require_member("delete runs")
        model, worker_id = await self._close(caller, request)
        self._workers.tell(model, worker_id, messages.Deleted(request.run_id))
        self._workers.announce(request.run_id)
        return pb.DeleteRunResponse()

    @threaded
    def _close(self, caller: Caller, request: pb.DeleteRunRequest) -> Whereabouts:
        with self._db.write() as session:
            # Accept a deleted run too, so that the checkpoints it left behind can still be deleted in one call.
            run = find_run(session, caller, request.run_id, for_update=True, even_deleted=request.delete_checkpoints)
            whereabouts = Whereabouts(run.base_model, run.worker_id)
            if request.delete_checkpoints:
                garbage.delete_rows(session, Checkpoint, Checkpoint.run_id == run.id)
            journal.close(session, run)
            audit.record_own(session, caller, "run.delete", run.id, delete_checkpoints=request.delete_checkpoints)
        return whereabouts

    def _describe(self, session: Session, caller: Caller, run: Run) -> runs_pb2.Run:
        return describe_runs(session, caller, Activity(session, self._workers, Run.id == run.id), [run])[0]


def _matching(session: Session, caller: Caller, request: pb.ListRunsRequest, activity: Activity) -> Select[Run]:
    filters = [overseen(caller), *_filters(session, caller, request, activity)]
    if request.search.strip():
        filters = [having_words(session, request.search, filters)]
    return select(Run).where(*filters).order_by(Run.created_at.desc(), Run.id)


def _filters(
    session: Session, caller: Caller, request: pb.ListRunsRequest, activity: Activity
) -> Iterator[ColumnElement[bool]]:
    if request.tenant or not request.all_tenants:
        yield Run.tenant_id == find_tenant(session, caller, request.tenant or caller.tenant_name).id
    for column, wanted in (Run.base_model, request.base_model), (Run.name, request.name), (Run.sweep, request.sweep):
        if wanted:
            yield column == wanted
    if request.state:
        if request.state not in runs_pb2.RunState.values():
            raise BadRequestError(f"state is {request.state}; it must be running, stuck, idle, released or cancelled")
        yield activity.state == request.state


def _continued(session: Session, caller: Caller, request: pb.CreateRunRequest) -> Run:
    """A run that starts from a checkpoint.

    The run refers to the checkpoint's blob as its state, which keeps the blob from deletion until the first snapshot.
    """
    if any(field.name != "scalar_head" for field, _ in request.lora.ListFields()):
        raise BadRequestError("lora cannot be set together with state_path, which brings its own; only scalar_head can")
    checkpoint, source = find_usable(session, caller, request.state_path, request.base_model)
    if request.with_optimizer and checkpoint.kind != "weights":
        raise BadRequestError(
            f"state_path {request.state_path} holds weights alone, with no optimizer; "
            "use a path from save_state, of the form tinsmith://RUN/weights/NAME"
        )
    had_head = source.lora.get("scalar_head", False)
    has_head = request.lora.scalar_head if request.lora.HasField("scalar_head") else had_head
    if request.with_optimizer and has_head != had_head:
        raise BadRequestError("scalar_head cannot be changed with_optimizer, which continues a run exactly")
    return Run(
        base_model=source.base_model,
        lora=source.lora | {"scalar_head": has_head},
        seed=source.seed,
        chat_format=source.chat_format,
        end_tokens=source.end_tokens,
        state_blob=checkpoint.blob,
        state_bytes=checkpoint.size_bytes,
        state_weights_only=not request.with_optimizer,
        series=series_of(source) if request.with_optimizer and source.tenant_id == caller.tenant_id else None,
    )


def describe_runs(session: Session, caller: Caller, activity: Activity, runs: Sequence[Run]) -> list[runs_pb2.Run]:
    """Describe the runs with a few queries, however many runs there are."""
    newest = _newest_checkpoints(session, caller, [run.id for run in runs])
    return _describe_runs(session, caller, activity, runs, newest)


def _describe_runs(
    session: Session, caller: Caller, activity: Activity, runs: Sequence[Run], newest: _Newest
) -> list[runs_pb2.Run]:
    ids = [run.id for run in runs]
    described = activity.describe(one_of(ids))
    tenants = select(Tenant.id, Tenant.name).where(Tenant.id.in_({run.tenant_id for run in runs}))
    owners = dict(session.execute(tenants).all())
    for run in runs:
        described[run.id].MergeFrom(_facts(run, owners[run.tenant_id], newest))
        records.explain(described[run.id], run, own=run.tenant_id == caller.tenant_id)
    return [described[id_] for id_ in ids]


def _facts(run: Run, owner: str, newest: _Newest) -> runs_pb2.Run:
    state, sampler = (newest.get((run.id, kind)) for kind in ("weights", "sampler_weights"))
    return runs_pb2.Run(
        id=run.id,
        base_model=run.base_model,
        owner=owner,
        job_id=run.job_id or "",
        lora=runs_pb2.LoraConfig(seed=run.seed, **run.lora),
        user_metadata=run.user_metadata,
        create_time=timestamp(run.created_at),
        last_request_time=timestamp(run.last_request_at),
        release_time=timestamp(run.released_at),
        last_checkpoint=describe_checkpoint(state, run) if state else None,
        last_sampler_checkpoint=describe_checkpoint(sampler, run) if sampler else None,
    )


def _newest_checkpoints(session: Session, caller: Caller, run_ids: list[str]) -> _Newest:
    age = func.row_number().over(
        partition_by=(Checkpoint.run_id, Checkpoint.kind), order_by=Checkpoint.created_at.desc()
    )
    # IS TRUE keeps SQLite from using the tenant index, which would scan all of the tenant's checkpoints.
    own = (Checkpoint.tenant_id == caller.tenant_id).is_(true()), quota.unexpired()
    ranked = select(Checkpoint, age.label("age")).where(Checkpoint.run_id.in_(run_ids), *own).subquery()
    newest = session.scalars(select(aliased(Checkpoint, ranked)).where(ranked.c.age == 1))
    return {(checkpoint.run_id, checkpoint.kind): checkpoint for checkpoint in newest}
