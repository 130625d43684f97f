"""Periodic expiry and clean-up. Several processes may run it at the same time."""

import time

from sqlalchemy import Executable, delete, exists, func, or_, select, update

from tinsmith.protocol.wire import SAMPLER_HOLD_SECONDS
from tinsmith_store.database.dialects import Now
from tinsmith_store.process.settings import Retention
from tinsmith_store.storage import expiry, garbage, jobs, quota
from tinsmith_store.store import Store
from tinsmith_store.tables import (
    Checkpoint,
    ClientSession,
    Comparison,
    CountedSample,
    Episode,
    Job,
    JobState,
    Operation,
    Recovery,
    Reservation,
    Run,
    SampleFailure,
    Sampler,
    SampleWait,
    SignIn,
    Status,
    Tenant,
    Throughput,
    Vote,
    Worker,
    WorkerReport,
)
from tinsmith_store.workers import roster

from .collector import Collector
from .errors import FAILURE_SECONDS
from .sampling.playground import UNVOTED_SECONDS
from .sampling.samplers import USE_LAG
from .training.sessions import forsaken_samplers

SILENCE_SECONDS = 30
"""How long after its lease expires a worker is declared dead here.

Workers detect each other's expired leases sooner, so this matters only for a model's last worker.
"""
WORKER_ROW_SECONDS = 3600
COUNTED_SECONDS = 3600
REVIVED_SECONDS = 120
THROUGHPUT_SECONDS = 3600
JOB_SECONDS = 30 * 24 * 3600


class Housekeeping:
    def __init__(self, store: Store, retention: Retention) -> None:
        self._store, self._retention = store, retention
        self.collector = Collector(store, retention)
        self._silent: set[str] = set()
        self._expired_at = 0.0

    def sweep(self) -> None:
        self._reap()
        self.expire_weights()
        for statement in self._expiries():
            self._execute(statement)
        self._forget()
        self._expire_jobs()
        self._recount_storage()
        # A frozen worker may have written a blob that no row refers to yet. Keep such blobs until it is fenced off.
        self.collector.sweep(unwritten_too=not self._silent)

    def expire_weights(self) -> None:
        now = time.time()
        if now - self._expired_at > SAMPLER_HOLD_SECONDS / 2:
            self._revive_holds(now)
        self._expired_at, idle_since = now, now - self._retention.sampler_idle_seconds * (1 + USE_LAG)
        idle = (Sampler.last_used_at < idle_since) & (Sampler.held_until < idle_since)
        unwanted = idle | forsaken_samplers(self._retention), Sampler.held_until < now, ~expiry.SAVED, ~expiry.FOLLOWED
        for table, where in (Checkpoint, [Checkpoint.expires_at <= now]), (Sampler, unwanted):
            with self._store.db.write() as session:
                garbage.delete_rows(session, table, *where)

    def _revive_holds(self, now: float) -> None:
        """Extend the newest sampler holds after a start or an outage, during which clients could not renew them."""
        with self._store.db.write() as session:
            if newest := session.scalar(select(func.max(Sampler.held_until))):
                recent = Sampler.held_until.between(newest - SAMPLER_HOLD_SECONDS, until := now + REVIVED_SECONDS)
                session.execute(update(Sampler).where(recent).values(held_until=until))

    def trim_journals(self, ages: expiry.Ages) -> None:
        with self._store.db.read() as session:
            run_ids = expiry.runs_to_trim(session, ages)
        for run_id in run_ids:
            with self._store.db.write() as session:
                expiry.trim_journal(session, run_id, ages)

    def _reap(self) -> None:
        """Declare workers dead if two sweeps in a row find them silent.

        One sweep is not enough, since every worker looks silent just after a database outage.
        """
        silent = roster.silent_for(SILENCE_SECONDS)
        roster.reap(self._store.db, silent & Worker.id.in_(self._silent))
        with self._store.db.read() as session:
            self._silent = set(session.scalars(select(Worker.id).where(roster.PRESENT, silent)))

    def _expiries(self) -> list[Executable]:
        now, retention = time.time(), self._retention
        quiet_since = now - retention.run_idle_seconds
        lately = or_(Operation.status == Status.PENDING, Operation.finished_at > quiet_since)
        sampled = exists().where(Sampler.run_id == Run.id, Sampler.last_used_at > quiet_since, ~expiry.SAVED)
        forsaken = Run.last_request_at < quiet_since, ~exists().where(Operation.run_id == Run.id, lately), ~sampled
        reporting = exists().where(Worker.id == WorkerReport.worker_id)
        voted = exists().where(Vote.comparison_id == Comparison.id, Vote.choice.is_not(None))
        return [
            update(Run).where(Run.released_at.is_(None), Run.deleted_at.is_(None), *forsaken).values(released_at=now),
            delete(ClientSession).where(ClientSession.last_seen_at < now - retention.journal_seconds),
            delete(Reservation).where(Reservation.expires_at < Now() - COUNTED_SECONDS),
            delete(CountedSample).where(CountedSample.created_at < now - COUNTED_SECONDS),
            delete(SampleWait).where(SampleWait.expires_at < Now() - COUNTED_SECONDS),
            delete(SampleFailure).where(SampleFailure.last_at < now - max(retention.journal_seconds, FAILURE_SECONDS)),
            delete(Worker).where(~roster.PRESENT, ~roster.FAILED, roster.silent_for(WORKER_ROW_SECONDS)),
            delete(Worker).where(roster.FAILED, roster.silent_for(FAILURE_SECONDS)),
            delete(WorkerReport).where(~reporting),
            delete(Throughput).where(Throughput.second < now - THROUGHPUT_SECONDS),
            delete(Episode).where(Episode.expires_at < now),
            delete(SignIn).where(SignIn.expires_at < now),
            delete(Comparison).where(Comparison.created_at < now - UNVOTED_SECONDS, ~voted),
        ]

    def _forget(self) -> None:
        retention = self._retention
        seconds = max(retention.journal_seconds, retention.result_seconds)
        self.trim_journals(expiry.Ages(retention.result_seconds, seconds, seconds))
        unneeded = (~exists().where(table.run_id == Run.id) for table in (Checkpoint, Sampler))
        self._execute(delete(Recovery).where(Recovery.at < time.time() - seconds))
        self._execute(delete(Run).where(Run.deleted_at < time.time() - seconds, *unneeded))

    def _expire_jobs(self) -> None:
        abandoned = (Job.state == JobState.UPLOADING) & (Job.due_at < Now())
        with self._store.db.write() as session:
            jobs.delete(session, abandoned | (Job.ended_at < time.time() - JOB_SECONDS))

    def _recount_storage(self) -> None:
        with self._store.db.read() as session:
            limited = session.scalars(select(Tenant.id).where(Tenant.storage_bytes.is_not(None))).all()
        for tenant_id in limited:
            with self._store.db.write() as session:
                quota.recount(session, tenant_id)

    def _execute(self, statement: Executable) -> None:
        with self._store.db.write() as session:
            session.execute(statement, execution_options={"synchronize_session": False})
