"""Creating, watching, cancelling and deleting jobs."""

import asyncio
import secrets
from collections.abc import Callable, Collection, Mapping, Sequence, Set
from typing import NamedTuple

from sqlalchemy import ColumnElement, Select, func, select, true
from sqlalchemy.orm import Session

from tinsmith.errors import BadRequestError, ConflictError, NotFoundError, QuotaExceededError
from tinsmith.protocol.jobs import JOB_STATES, PIECE_BYTES
from tinsmith.protocol.wire import is_checkpoint, show
from tinsmith.v1 import common_pb2, runs_pb2
from tinsmith.v1 import jobs_pb2 as pb
from tinsmith_store.runs import usage
from tinsmith_store.storage import jobs, quota
from tinsmith_store.store import Store
from tinsmith_store.tables import ROW_BYTES, ApiKey, Job, JobLine, JobPiece, JobState, Run, Tenant

from ..catalog.checkpoints import find_usable
from ..catalog.models import Models
from ..common import MAX_PAGE, fingerprint, paged, threaded, timestamp
from ..deployment import Workers
from ..errors import WITHHELD
from ..tenancy import audit
from ..tenancy.access import Caller
from ..tenancy.ownership import overseen
from ..training.activity import Activity
from ..training.runs import describe_runs
from ..validation.checks import check_request_id, check_text
from .leftovers import Leftovers
from .queue import database_time

MAX_JOBS = 1000
"""How many jobs a tenant may have that have not ended."""
UPLOAD_SECONDS = 3600
_STATES = {name: code for code, name in JOB_STATES.items()}


class Contents(NamedTuple):
    """What only a job's own tenant may read."""

    request: pb.CreateJobRequest
    last_lines: Sequence[str]
    all_lines: int
    """How many its recipe has printed."""


class Jobs:
    def __init__(self, store: Store, models: Models, workers: Workers, leftovers: Leftovers) -> None:
        self._db, self._blobs, self._models, self._workers = store.db, store.blobs, models, workers
        self._leftovers = leftovers
        self.on_queued: Callable[[], object] = lambda: None
        """Tells the runners that there is a job. They also look for themselves."""

    @threaded
    def create(self, caller: Caller, request: pb.CreateJobRequest) -> pb.CreateJobResponse:
        from tinsmith.recipes.jobs import allowed  # Only a service that runs jobs needs the recipes in its memory.

        caller.require_member("create jobs")
        check_request_id(request.request_id)
        request.name = request.name or request.recipe
        models = allowed.check(request)
        with self._db.write() as session:
            usage.lock_tenant(session, caller.tenant_id)  # A repeat may be racing on another replica.
            job = session.scalar(select(Job).filter_by(tenant_id=caller.tenant_id, request_id=request.request_id))
            if job is None:
                job = self._add(session, caller, request, models)
            elif job.request_sha256 != fingerprint(request):
                raise ConflictError(f"request_id {show(request.request_id)} was used before with other content")
            return pb.CreateJobResponse(job=self._describe(session, caller, job), received_bytes=job.received_bytes)

    def _add(self, session: Session, caller: Caller, request: pb.CreateJobRequest, models: Collection[str]) -> Job:
        base_models = sorted({self._base_model(session, caller, model) for model in sorted(models)})
        unended = select(func.count()).where(Job.tenant_id == caller.tenant_id, Job.ended_at.is_(None))
        if session.scalars(unended).one() >= MAX_JOBS:
            raise QuotaExceededError(f"a tenant may have {MAX_JOBS} jobs that have not ended", limit=MAX_JOBS)
        job = Job(id=f"job-{secrets.token_hex(8)}", tenant_id=caller.tenant_id, key_id=caller.key_id)
        job.key_sha256, job.base_models = session.get_one(ApiKey, caller.key_id).sha256, base_models
        job.request_id, job.request_sha256 = request.request_id, fingerprint(request)
        job.request, job.recipe, job.name = request.SerializeToString(), request.recipe, request.name
        job.state, job.due_at = JobState.UPLOADING, database_time(session) + UPLOAD_SECONDS
        job.data_bytes = sum(file.size_bytes for file in request.files)
        job.size_bytes = ROW_BYTES + len(job.request) + job.data_bytes
        quota.require_room(session, caller.tenant_id, job.size_bytes)
        session.add(job)
        audit.record_own(session, caller, "job.create", job.id, recipe=job.recipe, name=job.name)
        session.flush()
        return job

    def _base_model(self, session: Session, caller: Caller, model: str) -> str:
        """Refuses a name that is neither a model on offer nor a checkpoint of one that the caller may read."""
        check_text("a model's name", model)
        name = find_usable(session, caller, model)[1].base_model if is_checkpoint(model) else model
        return self._models.require(session, name).name

    async def upload(self, caller: Caller, request: pb.UploadJobDataRequest) -> pb.UploadJobDataResponse:
        caller.require_member("upload data")
        job = await self._take_piece(caller, request, None)
        if job is None:
            job = await self._take_piece(caller, request, await asyncio.to_thread(self._blobs.put, "job", request.data))
        if job and job.state == pb.JOB_STATE_QUEUED:
            self.on_queued()
        return pb.UploadJobDataResponse(job=job)

    @threaded
    def _take_piece(self, caller: Caller, piece: pb.UploadJobDataRequest, blob: str | None) -> pb.Job | None:
        """Without the piece's `blob`, returns None if that is needed."""
        with self._db.write() as session:
            job = _find(session, _own(caller), piece.job_id, lock=True)
            if job.state == JobState.UPLOADING and piece.offset >= job.received_bytes:
                size = min(PIECE_BYTES, job.data_bytes - job.received_bytes)
                if (piece.offset, len(piece.data)) != (job.received_bytes, size):
                    raise BadRequestError(f"the next piece must have the offset {job.received_bytes} and {size} bytes")
                if blob is None:
                    return None
                session.add(JobPiece(job_id=job.id, start=piece.offset, blob=blob))
                job.received_bytes, job.due_at = piece.offset + size, database_time(session) + UPLOAD_SECONDS
                if job.received_bytes == job.data_bytes:
                    job.state, job.due_at = JobState.QUEUED, 0
            return self._describe(session, caller, job)

    @threaded
    def get(self, caller: Caller, request: pb.GetJobRequest) -> pb.GetJobResponse:
        with self._db.read() as session:
            return pb.GetJobResponse(
                job=self._describe(session, caller, _find(session, _overseen(caller), request.job_id))
            )

    @threaded
    def list(self, caller: Caller, request: pb.ListJobsRequest) -> pb.ListJobsResponse:
        query = select(Job).where(_overseen(caller) if request.all_tenants else _own(caller))
        if request.state:
            if request.state not in JOB_STATES:
                raise BadRequestError(f"state is {request.state}; it must be one of {', '.join(JobState)}")
            query = query.where(Job.state == JOB_STATES[request.state])
        with self._db.read() as session:
            found, cursor = paged(session, query.order_by(Job.created_at.desc(), Job.id), request.page)
            return pb.ListJobsResponse(jobs=self._describe_all(session, caller, found), cursor=cursor)

    @threaded
    def read_log(self, caller: Caller, request: pb.ReadJobLogRequest) -> pb.ReadJobLogResponse:
        with self._db.read() as session:
            job = _find(session, _own(caller), request.job_id)
            query = select(JobLine).where(JobLine.job_id == job.id, JobLine.number >= request.start)
            lines = session.scalars(query.order_by(JobLine.number).limit(MAX_PAGE)).all()
            return pb.ReadJobLogResponse(
                job=self._describe(session, caller, job),
                lines=[line.text for line in lines],
                next=lines[-1].number + 1 if lines else request.start,
            )

    @threaded
    def contents(self, caller: Caller, job_id: str, lines: int) -> Contents:
        with self._db.read() as session:
            job = _find(session, _own(caller), job_id)
            tail = select(JobLine.text).where(JobLine.job_id == job.id, JobLine.number >= job.log_lines - lines)
            last_lines = session.scalars(tail.order_by(JobLine.number)).all()
            return Contents(pb.CreateJobRequest.FromString(job.request), last_lines, job.log_lines)

    @threaded
    def runs(self, caller: Caller, job_ids: Sequence[str]) -> Mapping[str, Sequence[runs_pb2.Run]]:
        """Each job's runs, oldest first. A recipe can have several, and each attempt has its own."""
        with self._db.read() as session:
            found = session.scalars(_runs_of(job_ids).where(overseen(caller))).all()
            described = [*zip(found, self._describe_runs(session, caller, found), strict=True)]
            return {id_: [each for run, each in described if run.job_id == id_] for id_ in job_ids}

    @threaded
    def of_run(self, caller: Caller, run_id: str) -> str | None:
        """The id of the job that made a run, unless that job has been deleted."""
        with self._db.read() as session:
            return session.scalar(select(Job.id).where(_overseen(caller), Job.id == Run.job_id, Run.id == run_id))

    async def folder(self, caller: Caller, request: pb.GetJobFolderRequest) -> pb.GetJobFolderResponse:
        blob = await self._folder_blob(caller, request.job_id)
        return pb.GetJobFolderResponse(archive=await asyncio.to_thread(self._blobs.get, blob))

    @threaded
    def _folder_blob(self, caller: Caller, job_id: str) -> str:
        with self._db.read() as session:
            if (blob := _find(session, _own(caller), job_id).folder_blob) is None:
                raise ConflictError(f"{job_id} has saved nothing")
        return blob

    async def cancel(self, caller: Caller, request: pb.CancelJobRequest) -> pb.CancelJobResponse:
        caller.require_member("cancel jobs")
        job, ended = await self._cancel(caller, request.job_id)
        if ended:
            await self._leftovers.clear(ended.id, ended.attempt)
        return pb.CancelJobResponse(job=job)

    @threaded
    def _cancel(self, caller: Caller, job_id: str) -> tuple[pb.Job, Job | None]:
        """A job that has no runner ends now, and is then returned too."""
        with self._db.write() as session:
            job, ended = _find(session, _overseen(caller), job_id, lock=True), None
            if job.ended_at is None:
                if not job.cancel_asked:
                    job.cancel_asked = True
                    audit.record(session, caller.key_id, job.tenant_id, "job.cancel", job.id)
                if job.state != JobState.RUNNING or job.due_at <= database_time(session):
                    jobs.end(session, ended := job, JobState.CANCELLED)
            return self._describe(session, caller, job), ended

    @threaded
    def delete(self, caller: Caller, request: pb.DeleteJobRequest) -> pb.DeleteJobResponse:
        caller.require_member("delete jobs")
        with self._db.write() as session:
            if (job := _find(session, _own(caller), request.job_id, lock=True)).ended_at is None:
                raise ConflictError(f"{job.id} is {job.state}; cancel it first")
            jobs.delete(session, Job.id == job.id)
            audit.record_own(session, caller, "job.delete", job.id)
        return pb.DeleteJobResponse()

    def _describe(self, session: Session, caller: Caller, job: Job) -> pb.Job:
        return self._describe_all(session, caller, [job])[0]

    def _describe_all(self, session: Session, caller: Caller, found: Sequence[Job]) -> Sequence[pb.Job]:
        runs = session.scalars(_runs_of([job.id for job in found]))
        latest = {run.job_id: run for run in runs if run.user_metadata.get("role") in ("policy", "reward")}
        described = dict(zip(latest, self._describe_runs(session, caller, [*latest.values()]), strict=True))
        now, places, answers = database_time(session), _queue_places(session, found), []
        for job in found:
            run, error = described.get(job.id), common_pb2.Error.FromString(job.error) if job.error else None
            own = job.tenant_id == caller.tenant_id
            why = error.message if error and own else ""  # It can quote the tenant's paths and rows.
            answer = pb.Job(
                id=job.id,
                name=job.name,
                recipe=job.recipe,
                owner=session.get_one(Tenant, job.tenant_id).name,
                state=_STATES[job.state],
                waiting_for=_waiting_for(job, now, why, self._models.offered, run.waiting_for if run else ""),
                run=run,
                error=error if job.state == JobState.FAILED else None,
                attempts=job.attempt,
                queue_place=places.get(job.id, 0),
                create_time=timestamp(job.created_at),
                end_time=timestamp(job.ended_at),
            )
            if own:
                answer.checkpoint_path = job.checkpoint_path
                if job.result:
                    answer.result.ParseFromString(job.result)
            elif answer.HasField("error"):
                answer.error.message = WITHHELD
            answers.append(answer)
        return answers

    def _describe_runs(self, session: Session, caller: Caller, runs: Sequence[Run]) -> Sequence[runs_pb2.Run]:
        activity = Activity(session, self._workers, Run.id.in_([run.id for run in runs]))
        return describe_runs(session, caller, activity, runs)


def _runs_of(job_ids: Sequence[str]) -> Select[Run]:
    return select(Run).where(Run.job_id.in_(job_ids), Run.deleted_at.is_(None)).order_by(Run.created_at)


def _queue_places(session: Session, found: Sequence[Job]) -> dict[str, int]:
    """A place counts only the tenant's own jobs, since the order among tenants depends on whose jobs end first."""
    if not (tenants := {job.tenant_id for job in found if job.state == JobState.QUEUED}):
        return {}
    place = func.row_number().over(partition_by=Job.tenant_id, order_by=Job.created_at)
    queued = select(Job.id, place).where(Job.tenant_id.in_(tenants), Job.state == JobState.QUEUED)
    return dict(session.execute(queued).all())


def _waiting_for(job: Job, now: float, why: str, offered: Set[str], of_its_run: str) -> str:
    if job.state == JobState.UPLOADING:
        return f"{job.data_bytes - job.received_bytes} bytes of its data"
    if job.ended_at is None and (absent := {*job.base_models} - offered):
        return f"an operator to add the model {min(absent)}"
    if job.state == JobState.QUEUED:
        if not job.error or job.due_at <= now:
            return "a runner with room for it"
        return f"another attempt, since {why}" if why else "another attempt"
    if job.state == JobState.RUNNING:
        if job.due_at <= now:
            return "a runner to take over from one that is silent"
        return "its step to end, to be cancelled" if job.cancel_asked else of_its_run
    return ""


def _own(caller: Caller) -> ColumnElement[bool]:
    return Job.tenant_id == caller.tenant_id


def _overseen(caller: Caller) -> ColumnElement[bool]:
    """An operator watches and cancels all jobs, but reads no other tenant's log or folder, which quote its data."""
    return true() if caller.is_operator else _own(caller)


def _find(session: Session, among: ColumnElement[bool], job_id: str, lock: bool = False) -> Job:
    query = select(Job).where(among, Job.id == job_id)
    if (job := session.scalar(query.with_for_update() if lock else query)) is None:
        raise NotFoundError(f"there is no job {show(job_id)}; it never existed or was deleted")
    return job
