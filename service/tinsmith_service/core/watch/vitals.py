"""The whole service's figures for Prometheus. Labels are models, states and kinds: never tenants, runs or keys."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from tinsmith.protocol.wire import RUN_STATES
from tinsmith.v1.common_pb2 import ERROR_CODE_CANCELLED
from tinsmith_store.database import Database
from tinsmith_store.disk import FULL
from tinsmith_store.runs.usage import Tokens
from tinsmith_store.tables import Operation, Run, SampleFailure, Usage, Worker, WorkerState
from tinsmith_store.workers import reports, roster
from tinsmith_store.workers.reports import Report

from ..common import threaded
from ..deployment import Workers
from ..fleet import Health, describe_workers
from ..sampling.long_samples import Wait
from ..sampling.requests import Sampling
from ..tenancy.access import Caller
from ..tenancy.ownership import overseen
from ..training.activity import Activity
from .failures import SAMPLE_STATE
from .overview import RECENT_SECONDS, WaitingSamples, waiting_samples
from .timelines import FAILED

DEATH_SECONDS = 3600
_WORKER_STATES = ("loading", "ready", "draining", "silent", "hung")


class Vitals:
    def __init__(self, db: Database, workers: Workers, sampling: Sampling) -> None:
        self._db, self._workers, self._sampling = db, workers, sampling

    async def read(self, caller: Caller) -> list[Metric]:
        caller.require_operator("read the service's metrics")
        about = "The most tokens that this replica's open samples count, whether or not a worker has them."
        open_tokens = self._by_model("replica_sample_tokens", about, self._sampling.open_tokens)
        return [*await self._stored(caller, self._sampling.long.waits_here()), open_tokens, *self._of_disk()]

    def _of_disk(self) -> Iterator[Metric]:
        if disk := self._db.disk:
            yield GaugeMetricFamily("tinsmith_disk_free_bytes", "On the home's disk.", disk.free_bytes)
        full = any(FULL in (self._workers.obstacle(model) or "") for model in self._workers.models)
        yield GaugeMetricFamily("tinsmith_disk_full", "1 if work waits for room on a home's disk.", full)

    @threaded
    def _stored(self, caller: Caller, waits_here: list[Wait]) -> list[Metric]:
        """The metrics that come from the database, for which every replica reports the same values."""
        with self._db.read() as session:
            health = Health(session, self._workers)
            samples = waiting_samples(session, health, [*waits_here, *self._sampling.long.waits_elsewhere(session)])
            work = self._of_work(session, caller, samples)
            return [*work, *self._of_failures(session), *self._of_workers(session, health), self._tokens(session)]

    def _of_work(self, session: Session, caller: Caller, samples: list[WaitingSamples]) -> Iterator[Metric]:
        activity, now = Activity(session, self._workers, overseen(caller)), time.time()
        operations, tokens, waits = Counter[str](), Counter[str](), defaultdict[str, float](float)
        waits.update((each.base_model, each.seconds) for each in samples)
        for backlog in activity.backlogs.values():
            operations[backlog.base_model] += backlog.operations
            tokens[backlog.base_model] += backlog.tokens
            waits[backlog.base_model] = max(waits[backlog.base_model], now - backlog.since)
        yield self._by_model("queued_operations", "Operations that have not ended.", operations)
        waiting = Counter(backlog.base_model for backlog in activity.backlogs.values() if backlog.operations)
        yield self._by_model("queued_runs", "Runs that have such operations.", waiting)
        yield self._by_model("queued_tokens", "The tokens of those operations.", tokens)
        yield self._by_model("queue_wait_seconds", "The age of the oldest of them, or of the open samples.", waits)
        stuck = {each.base_model: each.samples for each in samples if each.obstacle}
        yield self._by_model("stuck_samples", "Open samples that lack a healthy worker, or storage.", stuck)
        counts = select(Run.base_model, activity.state.label("state"), func.count()).where(overseen(caller))
        runs = session.execute(counts.group_by(Run.base_model, "state"))
        found = {(model, RUN_STATES[state]): count for model, state, count in runs}
        yield self._by_state("runs", "Runs that are not deleted.", tuple(RUN_STATES.values()), found)

    def _of_failures(self, session: Session) -> Iterator[Metric]:
        since = time.time() - RECENT_SECONDS
        # Adding 0 keeps the query off the index on finished_at, so that it uses the status index.
        lately = FAILED, Operation.finished_at + 0 > since, Operation.error_code != ERROR_CODE_CANCELLED
        failed = select(Run.base_model, func.count()).where(Operation.run_id == Run.id, *lately)
        failures = dict(session.execute(failed.group_by(Run.base_model)).all())
        yield self._by_model("recent_failures", "Operations that failed or were refused within five minutes.", failures)
        sums = select(SampleFailure.base_model, SAMPLE_STATE.label("state"), func.sum(SampleFailure.samples))
        rows = session.execute(sums.where(SampleFailure.last_at > since).group_by(SampleFailure.base_model, "state"))
        samples = {(model, state): int(count) for model, state, count in rows}
        about = "Samples that failed or were refused within about five minutes."
        yield self._by_state("recent_sample_failures", about, ("failed", "refused"), samples)
        dead = select(Worker.base_model).where(Worker.state == WorkerState.DEAD, ~roster.silent_for(DEATH_SECONDS))
        deaths = Counter(session.scalars(dead))
        yield self._by_model("recent_worker_deaths", "Workers that died within an hour.", deaths)

    def _of_workers(self, session: Session, health: Health) -> Iterator[Metric]:
        ready = {model: not health.obstacle(model) for model in self._workers.models}
        yield self._by_model("model_ready", "1 if the model has a healthy worker, of any role.", ready)
        workers, latest = describe_workers(session), reports.latest(session)
        states = Counter((worker.base_model, worker.state) for worker in workers)
        yield self._by_state("workers", "Workers that have joined.", _WORKER_STATES, states)
        # A worker's id changes at every start, so its label is its index among the model's workers, by start time.
        slots, placed, samples = Counter[str](), dict[tuple[str, ...], Report](), Counter[str]()
        for worker in sorted(workers, key=lambda each: each.start_time.ToNanoseconds()):
            if worker.id in latest:
                placed[worker.base_model, str(slots[worker.base_model])] = latest[worker.id][0]
                slots[worker.base_model] += 1
                samples[worker.base_model] += worker.load.open_samples
        yield self._by_model("open_samples", "Sample requests that workers have.", samples)
        yield from reports.gauges(["model", "slot"], placed)

    def _tokens(self, session: Session) -> Metric:
        family = CounterMetricFamily("tinsmith_tokens", "Tokens of work that succeeded.", labels=["model", "kind"])
        sums = select(Usage.base_model, *(func.sum(getattr(Usage, name)) for name in Tokens._fields))
        found = {model: counts for model, *counts in session.execute(sums.group_by(Usage.base_model))}
        for model in self._workers.models:
            for name, count in zip(Tokens._fields, found.get(model, Tokens()), strict=True):
                family.add_metric([model, name.removesuffix("_tokens")], int(count))
        return family

    def _by_model(self, name: str, about: str, values: Mapping[str, float]) -> Metric:
        family = GaugeMetricFamily(f"tinsmith_{name}", about, labels=["model"])
        for model in sorted({*self._workers.models, *values}):
            family.add_metric([model], values.get(model, 0))
        return family

    def _by_state(
        self, name: str, about: str, states: tuple[str, ...], counts: Mapping[tuple[str, str], int]
    ) -> Metric:
        family = GaugeMetricFamily(f"tinsmith_{name}", about, labels=["model", "state"])
        for model in sorted({*self._workers.models, *(model for model, _ in counts)}):
            for state in states:
                family.add_metric([model, state], counts.get((model, state), 0))
        return family
