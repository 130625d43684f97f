"""The queue of jobs, which is their rows. A runner claims a job for one attempt, and holds it by a lease.

Each attempt has a higher number, which every write checks. So a runner that was only frozen can record nothing more.
"""

import secrets
import time
from collections.abc import Collection, Sequence, Set
from dataclasses import dataclass, field

from sqlalchemy import delete, func, select, update
from sqlalchemy.orm import Session, aliased

from tinsmith.errors import APIConnectionError, ConflictError, InternalServerError, QuotaExceededError, TinsmithError
from tinsmith.v1 import jobs_pb2 as pb
from tinsmith_store.database import Database
from tinsmith_store.database.dialects import Now
from tinsmith_store.process.settings import JobSettings
from tinsmith_store.runs import usage
from tinsmith_store.storage import garbage, jobs, quota
from tinsmith_store.tables import Job, JobLine, JobPiece, JobState, Run, Tenant

from ..common import threaded
from ..tenancy import audit
from ..tenancy.access import JOB_KEY_PREFIX, hash_key

KEPT_LINES = 10_000
MAX_CRASHES = 3
"""With no new checkpoint between them."""
REFUSED_SECONDS = 3 * 24 * 3600
"""How long a job waits for quotas without reaching a new checkpoint."""
LONGEST_WAIT_SECONDS = 3600
"""A quota may be raised meanwhile."""


class LostJobError(Exception):
    """The job has ended, or has gone to another attempt."""


@dataclass(frozen=True)
class Claim:
    job_id: str
    attempt: int
    key: str = field(repr=False)
    """It acts for the key that submitted the job, as a member, until this attempt ends."""
    request: bytes
    base_models: Sequence[str]
    pieces: Sequence[str]
    folder_blob: str | None
    log_lines: int
    earlier_runs: frozenset[str]
    """Those that earlier attempts have left."""


class Queue:
    def __init__(self, db: Database, settings: JobSettings) -> None:
        self._db, self._settings = db, settings

    def forget_leases(self) -> None:
        """For a service's only runner, as it starts."""
        with self._db.write() as session:
            session.execute(update(Job).where(Job.state == JobState.RUNNING).values(due_at=0))

    @threaded
    def claim(self, held: Collection[str], offered: Set[str]) -> Claim | None:
        """Take the oldest job of the tenant that runs the fewest, and among those of the one served longest ago.

        A job waits while one of its base models is not `offered`.
        """
        other = aliased(Job)
        alike = other.tenant_id == Job.tenant_id
        busy = (
            select(func.count()).where(alike, other.state == JobState.RUNNING, other.due_at > Now()).scalar_subquery()
        )
        served = select(func.coalesce(func.max(other.started_at), 0)).where(alike).scalar_subquery()
        # A job needs an open run. With a quota of 0 it starts all the same, and fails with the reason.
        has_room = (busy < self._settings.tenant_jobs) & (
            (busy == 0) | (busy < func.coalesce(Tenant.open_runs, busy + 1))
        )
        due = Job.state.in_([JobState.QUEUED, JobState.RUNNING]), Job.due_at <= Now(), Job.id.not_in(held)
        waiting = select(Job.id).join(Tenant).where(*due, has_room)
        while True:
            with self._db.read() as session:
                found = session.execute(waiting.add_columns(Job.base_models).order_by(busy, served, Job.created_at))
                if (job_id := next((id_ for id_, models in found.all() if offered >= {*models}), None)) is None:
                    return None
            with self._db.write() as session:
                if job := session.get(Job, job_id, with_for_update=True):
                    usage.lock_tenant(session, job.tenant_id)  # So that racing runners count each other's claims.
                    if session.scalar(waiting.where(Job.id == job_id)):
                        return self._begin(session, job)

    def _begin(self, session: Session, job: Job) -> Claim:
        key = JOB_KEY_PREFIX + secrets.token_urlsafe(32)
        job.state, job.attempt, job.sha256, job.error = JobState.RUNNING, job.attempt + 1, hash_key(key), None
        job.started_at, job.due_at = time.time(), database_time(session) + self._settings.job_lease_seconds
        pieces = session.scalars(select(JobPiece.blob).filter_by(job_id=job.id).order_by(JobPiece.start)).all()
        runs = frozenset(session.scalars(select(Run.id).filter_by(job_id=job.id, deleted_at=None)))
        return Claim(
            job.id, job.attempt, key, job.request, job.base_models, pieces, job.folder_blob, job.log_lines, runs
        )

    @threaded
    def renew(self, claim: Claim, first: int, lines: Sequence[str]) -> bool:
        """Renew the lease, and add the log's lines from number `first`. Returns whether the job is to be cancelled."""
        with self._db.write() as session:
            job = _held(session, claim)
            job.due_at = database_time(session) + self._settings.job_lease_seconds
            if new := lines[job.log_lines - first :]:  # A commit that raised may have gone through.
                session.add_all(
                    JobLine(job_id=job.id, number=n, text=text) for n, text in enumerate(new, job.log_lines)
                )
                job.log_lines += len(new)
                old = delete(JobLine).where(JobLine.job_id == job.id, JobLine.number < job.log_lines - KEPT_LINES)
                _grow(session, job, _size(new) - _size(session.scalars(old.returning(JobLine.text)).all()))
            return job.cancel_asked

    @threaded
    def save(self, claim: Claim, blob: str, size_bytes: int, checkpoints: Sequence[str], latest: str) -> None:
        """Record the recipe's folder, and the checkpoints that it names."""
        with self._db.write() as session:
            if (job := _held(session, claim)).sha256 is None:
                raise LostJobError
            if job.folder_blob != blob:
                garbage.drop(session, [job.folder_blob])
            if set(checkpoints) - set(job.checkpoints):
                job.crashes, job.refused_since = 0, None
            _grow(session, job, size_bytes - job.folder_bytes)
            job.folder_blob, job.folder_bytes = blob, size_bytes
            if latest and latest not in job.checkpoints:  # A resumed pipeline saves its ended stages' folders again.
                job.checkpoint_path = latest
            job.checkpoints = list(checkpoints)

    @threaded
    def shut_out(self, claim: Claim) -> None:
        """End the attempt's key and its saves, so that what it has left can be cleared."""
        with self._db.write() as session:
            _held(session, claim).sha256 = None

    @threaded
    def end(self, claim: Claim, ending: pb.Job | TinsmithError | None) -> None:
        """End an attempt with a result or an error, or with None if it was stopped through no fault of its own."""
        with self._db.write() as session:
            job, now = _held(session, claim), database_time(session)
            if isinstance(ending, pb.Job):
                job.checkpoint_path, job.result = ending.checkpoint_path, ending.result.SerializeToString()
                state = JobState.FINISHED
            elif job.cancel_asked:
                state = JobState.CANCELLED
            else:
                job.error = ending.to_proto().SerializeToString() if ending else None
                if (pause := _pause_after(job, ending, now)) is not None:
                    job.state, job.due_at, job.sha256 = JobState.QUEUED, now + pause, None
                    return
                state = JobState.FAILED
            jobs.end(session, job, state)
            audit.record(session, job.key_id, job.tenant_id, "job.end", job.id, state=state)
        with self._db.write() as session:  # Its runs may be what the tenant's other jobs were waiting for.
            refused = Job.tenant_id == job.tenant_id, Job.state == JobState.QUEUED, Job.refused_since.is_not(None)
            session.execute(update(Job).where(*refused).values(due_at=0))


def database_time(session: Session) -> float:
    return session.scalars(select(Now())).one()


def _pause_after(job: Job, error: TinsmithError | None, now: float) -> float | None:
    """How long to wait before another attempt, or None if the job has failed."""
    if error is None or isinstance(error, APIConnectionError):
        return 0
    if isinstance(error, QuotaExceededError) and error.retry_after is not None:
        job.refused_since = job.refused_since or now
        return min(error.retry_after, LONGEST_WAIT_SECONDS) if now < job.refused_since + REFUSED_SECONDS else None
    # A conflict is what a run reports when the database has lost some of its steps.
    if isinstance(error, InternalServerError | ConflictError):
        job.crashes += 1
        return 0 if job.crashes < MAX_CRASHES else None
    return None


def _held(session: Session, claim: Claim) -> Job:
    job = session.get(Job, claim.job_id, with_for_update=True)
    # A database that has lost commits can give a number out twice, but not a key.
    if job is None or (job.state, job.attempt) != (JobState.RUNNING, claim.attempt):
        raise LostJobError
    if job.sha256 not in (None, hash_key(claim.key)):
        raise LostJobError
    return job


def _grow(session: Session, job: Job, more_bytes: int) -> None:
    job.size_bytes += more_bytes
    quota.note_growth(session, job.tenant_id, more_bytes)


def _size(lines: Sequence[str]) -> int:
    return sum(len(line.encode()) for line in lines)
