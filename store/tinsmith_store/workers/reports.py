"""The status that each worker reports every few seconds. It is for people and metrics: no work depends on it."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from prometheus_client.core import GaugeMetricFamily
from sqlalchemy import Dialect, bindparam, select
from sqlalchemy.orm import Session

from ..database import Database
from ..database.dialects import Now, upsert
from ..database.statement import Statement
from ..tables import Worker, WorkerReport
from .roster import PRESENT

LONGEST_PAUSE_SECONDS = 3
"""After this long a worker reports even if nothing has changed, since a lack of reports shows that it is frozen."""


def _gauge(about: str) -> Any:
    return field(default=0, metadata={"about": about})


@dataclass(frozen=True)
class Report:
    device: str = ""
    memory_bytes: int = _gauge("Device memory that the worker holds. On a CPU, its resident memory.")
    memory_limit_bytes: int = _gauge("All the memory of the worker's device.")
    kv_active_tokens: int = _gauge("Slots of the KV cache that running samples need.")
    kv_cached_tokens: int = _gauge("Slots of the KV cache that hold prefixes, and can be evicted.")
    kv_limit_tokens: int = _gauge("The size of the KV cache.")
    resident_runs: int = _gauge("Runs whose adapter and optimizer are on the device.")
    resident_runs_limit: int = _gauge("How many runs can be on the device.")
    resident_samplers: int = _gauge("Frozen adapters that are on the device.")
    busy_ratio: float = _gauge("The share of the last seconds that the engine spent in passes.")
    pass_seconds: float = _gauge("How long the pass that is running has taken so far.")
    vllm_up: int = _gauge("1 while a vLLM that has passed its check draws the worker's samples.")
    vllm_adapters: int = _gauge("Adapters that the worker has loaded on vLLM.")
    vllm_served_requests: int = _gauge("Sample requests that vLLM has served since the worker started.")
    vllm_unserved_requests: int = _gauge("Sample requests that went to the engine instead, or were refused.")
    samples: dict[str, int] = field(default_factory=dict)
    """Open sample requests, by tenant id."""
    engine: dict[str, Any] = field(default_factory=dict)
    """The path and the kernels in use, as the fields of the `WorkerEngine` message."""


def _publication(dialect: Dialect) -> Any:
    insert = upsert(dialect, WorkerReport).values(worker_id=bindparam("worker"), at=Now(), body=bindparam("json"))
    return insert.on_conflict_do_update(index_elements=["worker_id"], set_={"at": Now(), "body": insert.excluded.body})


_PUBLISH = Statement(_publication)


def publish(db: Database, worker_id: str, report: Report) -> None:
    db.write_one(_PUBLISH, worker=worker_id, json=json.dumps(vars(report)))


def latest(session: Session) -> dict[str, tuple[Report, float]]:
    """The report and its age in seconds, for each worker that is present and has loaded its model."""
    query = select(WorkerReport.worker_id, WorkerReport.body, Now() - WorkerReport.at)
    known = {each.name for each in fields(Report)}  # During an upgrade, a worker may be of a later release.
    return {
        worker_id: (Report(**{name: body[name] for name in known & body.keys()}), age)
        for worker_id, body, age in session.execute(query.where(WorkerReport.worker_id == Worker.id, PRESENT))
    }


def gauges(labels: Sequence[str], reports: Mapping[tuple[str, ...], Report]) -> Iterator[GaugeMetricFamily]:
    for each in fields(Report):
        if each.metadata:
            family = GaugeMetricFamily(f"tinsmith_worker_{each.name}", each.metadata["about"], labels=labels)
            for values, report in reports.items():
                family.add_metric(values, getattr(report, each.name))
            yield family
