"""An overview of the service: one tenant's work, or for an operator all tenants' work."""

import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sqlalchemy import ColumnElement, func, select, true
from sqlalchemy.orm import Session

from tinsmith.v1 import admin_pb2, runs_pb2
from tinsmith_store.database import Database
from tinsmith_store.runs.usage import SLICE_SECONDS, Tokens
from tinsmith_store.tables import Operation, Run, Tenant, Throughput, WorkerRole
from tinsmith_store.workers import reports

from ..catalog.models import Models
from ..common import threaded
from ..deployment import Workers
from ..fleet import Health, describe_workers
from ..sampling.long_samples import LOOK_SECONDS, LongSamples, Wait
from ..tenancy.access import Caller
from ..tenancy.ownership import overseen
from ..training.activity import Activity
from ..training.runs import describe_runs

HISTORY_SECONDS, RATE_SECONDS, RECENT_SECONDS = 900, 60, 300
RECENT_OPERATIONS, SHOWN_RUNS = 200, 10
SLOW_SECONDS = 30
"""Samples that have been open for this long are pointed out, even if nothing seems wrong with their workers."""


class Rate(NamedTuple):
    """Tokens per second in the minute before `time`. Tokens are counted when their work ends."""

    time: int
    prefill: float
    sampled: float
    trained: float


class WaitingSamples(NamedTuple):
    """The open samples of one model."""

    base_model: str
    samples: int
    seconds: float
    """The age of the oldest."""
    tenants: list[str]
    obstacle: str | None

    @property
    def slow(self) -> bool:
        return self.seconds >= SLOW_SECONDS


@dataclass(frozen=True)
class Glance:
    obstacles: dict[str, str]
    states: Counter[int]
    """How many runs are in each state."""
    active: list[runs_pb2.Run]
    """Stuck and running runs, with the stuck ones first."""
    rates: list[Rate]
    queued_operations: int
    queued_tokens: int
    open_samples: int
    waiting: list[WaitingSamples]
    longest_wait: float | None
    """The age in seconds of the oldest pending operation or open sample."""
    recent_waits: list[float]
    """The waiting times in seconds of the latest successful operations, sorted."""
    workers: list[admin_pb2.Worker]
    """Empty unless the caller is an operator. The same holds for `ailments`."""
    ailments: dict[str, str]

    @property
    def held_up(self) -> bool:
        return (self.longest_wait or 0) >= LOOK_SECONDS

    @property
    def stuck_samples(self) -> int:
        return sum(each.samples for each in self.waiting if each.obstacle)


class Overview:
    def __init__(self, db: Database, models: Models, workers: Workers, long_samples: LongSamples) -> None:
        self._db, self._models, self._workers, self._long_samples = db, models, workers, long_samples

    async def glance(self, caller: Caller) -> Glance:
        return await self._glance(caller, self._long_samples.waits_here())

    @threaded
    def _glance(self, caller: Caller, waits_here: list[Wait]) -> Glance:
        now, in_view = time.time(), overseen(caller)
        with self._db.read() as session:
            activity, health = Activity(session, self._workers, in_view), Health(session, self._workers)
            backlogs, state = activity.backlogs.values(), activity.state.label("state")
            runs = select(Run).where(
                in_view, activity.state.in_([runs_pb2.RUN_STATE_STUCK, runs_pb2.RUN_STATE_RUNNING])
            )
            runs = runs.order_by(activity.state != runs_pb2.RUN_STATE_STUCK, Run.created_at.desc()).limit(SHOWN_RUNS)
            counts = select(state, func.count()).where(in_view).group_by("state")
            waits = [*waits_here, *self._long_samples.waits_elsewhere(session)]
            waits = [wait for wait in waits if caller.is_operator or wait.tenant_id == caller.tenant_id]
            starts = [backlog.since for backlog in backlogs] + [wait.since for wait in waits]
            obstacles = {model: obstacle for model in self._workers.models if (obstacle := health.obstacle(model))}
            return Glance(
                obstacles=self._models.obstacles() | obstacles,
                states=Counter(dict(session.execute(counts).all())),
                active=describe_runs(session, caller, activity, list(session.scalars(runs))),
                rates=_rates(session, true() if caller.is_operator else Throughput.tenant_id == caller.tenant_id),
                queued_operations=sum(backlog.operations for backlog in backlogs),
                queued_tokens=sum(backlog.tokens for backlog in backlogs),
                # Only workers know of other replicas' young samples, and only replicas of those without a worker.
                open_samples=max(_at_workers(session, caller), sum(wait.samples for wait in waits)),
                waiting=waiting_samples(session, health, waits),
                longest_wait=now - min(starts) if starts else None,
                recent_waits=recent_waits(session, in_view),
                workers=describe_workers(session) if caller.is_operator else [],
                ailments=health.ailments if caller.is_operator else {},
            )


def waiting_samples(session: Session, health: Health, waits: Sequence[Wait]) -> list[WaitingSamples]:
    tenants = select(Tenant.id, Tenant.name).where(Tenant.id.in_({wait.tenant_id for wait in waits}))
    names, by_model = dict(session.execute(tenants).all()), defaultdict[str, list[Wait]](list)
    for wait in waits:
        by_model[wait.base_model].append(wait)
    return [
        WaitingSamples(
            base_model=model,
            samples=sum(wait.samples for wait in own),
            seconds=time.time() - min(wait.since for wait in own),
            tenants=sorted({names[wait.tenant_id] for wait in own}),
            obstacle=health.obstacle(model, role=WorkerRole.SAMPLE),
        )
        for model, own in sorted(by_model.items())
    ]


def recent_waits(session: Session, which: ColumnElement[bool]) -> list[float]:
    wait = Operation.finished_at - Operation.created_at - func.coalesce(Operation.compute_seconds, 0)
    # Filter by error code, not status: SQLite would prefer the status index, and read every finished operation.
    recent = Operation.finished_at > time.time() - RECENT_SECONDS, Operation.error_code.is_(None)
    query = select(wait).where(*recent, select(Run.id).where(Run.id == Operation.run_id, which).exists())
    waits = session.scalars(query.order_by(Operation.finished_at.desc()).limit(RECENT_OPERATIONS))
    return sorted(max(seconds or 0, 0) for seconds in waits)


def _at_workers(session: Session, caller: Caller) -> int:
    samples = sum((Counter(report.samples) for report, _ in reports.latest(session).values()), Counter[str]())
    return samples.total() if caller.is_operator else samples[caller.tenant_id]


def _rates(session: Session, which: ColumnElement[bool]) -> list[Rate]:
    end = int(time.time()) // SLICE_SECONDS * SLICE_SECONDS
    starts = range(end - HISTORY_SECONDS - RATE_SECONDS, end + 1, SLICE_SECONDS)
    sums = (func.sum(getattr(Throughput, name)) for name in Tokens._fields)
    query = select(Throughput.second, *sums).where(which, Throughput.second >= starts[0]).group_by(Throughput.second)
    found = {second: [int(count) for count in counts] for second, *counts in session.execute(query)}
    slices, width = [found.get(start, [0, 0, 0]) for start in starts], RATE_SECONDS // SLICE_SECONDS
    return [
        Rate(
            starts[at],
            *(round(sum(kind) / RATE_SECONDS, 2) for kind in zip(*slices[at - width + 1 : at + 1], strict=True)),
        )
        for at in range(width, len(starts))
    ]
