"""The metrics and rollouts that a client logs for a run. They are not journalled, and are deleted with the run."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import takewhile
from typing import NamedTuple

from sqlalchemy import delete, exists, func, insert, select
from sqlalchemy.orm import Session

from tinsmith.errors import BadRequestError
from tinsmith.protocol.wire import show
from tinsmith.v1 import logs_pb2 as pb
from tinsmith.v1.common_pb2 import Cursor
from tinsmith_store.database import Database
from tinsmith_store.database.dialects import upsert
from tinsmith_store.storage import quota
from tinsmith_store.tables import LARGEST_METRIC, POINT_BYTES, ROW_BYTES, SERVICE_METRICS, Metric, Rollout, Run

from ..common import paged, threaded
from ..tenancy.access import Caller
from ..tenancy.ownership import find_overseen_run, find_run
from ..validation.checks import MAX_NAME, check_request_id, in_range
from .records import note_held_out

MAX_ENTRIES = 1000
MAX_NAMES = 1000
MAX_POINTS = 2_000_000
MAX_ROLLOUT_BYTES = 256 << 10
KEPT_ROLLOUT_BYTES = 64 << 20
ROLLOUT_SHARE = 8
"""A run's rollouts take at most 1/ROLLOUT_SHARE of the storage quota, which leaves room for its checkpoints."""
_LOGGED = ~Metric.name.startswith(SERVICE_METRICS)

PER_PAGE = 64
"""Rollouts per page. A group that is larger than this is still shown whole."""
REMEMBERED_STEPS = 16
KEYS_PER_QUERY = 1000


class Logs:
    def __init__(self, db: Database) -> None:
        self._db = db

    @threaded
    def log_metrics(self, caller: Caller, request: pb.LogMetricsRequest) -> pb.LogMetricsResponse:
        caller.require_member("log metrics")
        in_range("the number of metrics", len(request.metrics), 1, MAX_ENTRIES)
        for metric in request.metrics:
            _check_number("metric", metric.name, metric.value)
            in_range("step", metric.step, 0)
            if metric.name.lower().startswith(SERVICE_METRICS):  # SQLite's LIKE ignores case.
                raise BadRequestError(
                    f"metric {show(metric.name)}: names under {SERVICE_METRICS} are the service's own"
                )
        points = {(metric.name, metric.step): metric.value for metric in request.metrics}
        names, steps = map(set, zip(*points, strict=True))
        self._require_disk()
        put = upsert(self._db.engine.dialect, Metric)
        put = put.on_conflict_do_update(index_elements=Metric.__table__.primary_key, set_={"value": put.excluded.value})
        with self._db.write() as session:
            run = find_run(session, caller, request.run_id, for_update=True)
            in_range("the number of the run's points", run.metric_points, 0, MAX_POINTS)
            own = select(Metric.name).where(Metric.run_id == run.id, _LOGGED)
            known = own.add_columns(Metric.step).where(Metric.name.in_(names), Metric.step.in_(steps))
            new = len(points.keys() - map(tuple, session.execute(known)))
            quota.require_room(session, caller.tenant_id, new * POINT_BYTES)
            run.metric_points += new
            latest = select(func.max(Metric.step)).where(Metric.run_id == run.id)
            ends = {name: session.scalar(latest.where(Metric.name == name)) for name in names}
            run.metric_rewrites += any((end := ends[name]) is not None and step <= end for name, step in points)
            # Counting the names reads every point, so it is done only when the request has a new name.
            if None in ends.values():
                in_range(
                    "the number of the run's metrics", len({*names, *session.scalars(own.distinct())}), 0, MAX_NAMES
                )
            rows = [{"run_id": run.id, "name": name, "step": step, "value": v} for (name, step), v in points.items()]
            session.execute(put, rows)
            note_held_out(run, points)
        return pb.LogMetricsResponse()

    @threaded
    def list_metrics(self, caller: Caller, request: pb.ListMetricsRequest) -> pb.ListMetricsResponse:
        with self._db.read() as session:
            query = select(Metric).where(Metric.run_id == find_overseen_run(session, caller, request.run_id).id)
            query = query.where(Metric.name == request.name if request.name else _LOGGED)
            rows, cursor = paged(session, query.order_by(Metric.name, Metric.step), request.page)
            metrics = [pb.Metric(name=row.name, step=row.step, value=row.value) for row in rows]
        return pb.ListMetricsResponse(metrics=metrics, cursor=cursor)

    @threaded
    def log_rollouts(self, caller: Caller, request: pb.LogRolloutsRequest) -> pb.LogRolloutsResponse:
        caller.require_member("log rollouts")
        check_request_id(request.request_id)
        in_range("the number of rollouts", len(request.rollouts), 1, MAX_ENTRIES)
        for index, rollout in enumerate(request.rollouts):
            in_range(f"the size of rollout {index} in bytes", rollout.ByteSize(), 0, MAX_ROLLOUT_BYTES)
            in_range("step", rollout.step, 0)
            for name, value in [("reward", rollout.reward), *rollout.scores.items()]:
                _check_number(f"rollout {index}'s score", name, value)
        self._require_disk()
        with self._db.write() as session:
            run = find_run(session, caller, request.run_id, for_update=True)
            known = exists().where(Rollout.run_id == run.id, Rollout.request_id == request.request_id)
            if not session.scalar(select(known)):
                self._add_rollouts(session, caller, run, request)
        return pb.LogRolloutsResponse()

    def _add_rollouts(self, session: Session, caller: Caller, run: Run, request: pb.LogRolloutsRequest) -> None:
        """Store the request's rollouts, and delete the run's oldest rollouts to stay within its size limit."""
        own, keys = Rollout.run_id == run.id, {"run_id": run.id, "request_id": request.request_id}
        rows, end = [], session.scalar(select(func.max(Rollout.end_byte)).where(own)) or 0
        start, most = end, KEPT_ROLLOUT_BYTES
        for rollout in request.rollouts:
            end += len(body := rollout.SerializeToString()) + ROW_BYTES
            rows.append({"end_byte": end, "step": rollout.step, "body": body, **keys})
        if caller.quotas.storage_bytes is not None:
            most = min(most, caller.quotas.storage_bytes // ROLLOUT_SHARE)
        if self._db.disk:
            most = min(most, self._db.disk.total_bytes // (2 * ROLLOUT_SHARE) or most)
        oldest = delete(Rollout).where(own, Rollout.end_byte <= min(end - most, start))
        growth = end - start - sum(session.scalars(oldest.returning(func.length(Rollout.body) + ROW_BYTES)))
        quota.require_room(session, caller.tenant_id, growth)
        session.execute(insert(Rollout), rows)
        run.rollout_bytes += growth

    def _require_disk(self) -> None:
        if self._db.disk:
            self._db.disk.require_room()

    @threaded
    def list_rollouts(self, caller: Caller, request: pb.ListRolloutsRequest) -> pb.ListRolloutsResponse:
        with self._db.read() as session:
            query = select(Rollout.body).where(Rollout.run_id == find_run(session, caller, request.run_id).id)
            query = query.where(Rollout.step == request.step) if request.HasField("step") else query
            bodies, cursor = paged(session, query.order_by(Rollout.step.desc(), Rollout.end_byte), request.page)
        return pb.ListRolloutsResponse(rollouts=map(pb.Rollout.FromString, bodies), cursor=cursor)


def _check_number(what: str, name: str, value: float) -> None:
    if not (0 < len(name) <= MAX_NAME and name.isprintable()):
        raise BadRequestError(f"{what} {show(name)} needs a name of 1 to {MAX_NAME} printable characters")
    in_range(f"{what} {show(name)}", value, -LARGEST_METRIC, LARGEST_METRIC)


class StepPage(NamedTuple):
    steps: list[int]
    """All steps that have rollouts, in order."""
    step: int
    groups: list[list[pb.Rollout]]
    cursor: Cursor
    """Its offset, limit and total count groups, not rollouts."""


class RolloutGroups:
    def __init__(self, db: Database) -> None:
        self._db = db
        # Cached, since grouping has to read every rollout's body, and an open web page polls every few seconds.
        self._groups = lru_cache(REMEMBERED_STEPS)(self._read_groups)

    @threaded
    def page(self, caller: Caller, run_id: str, step: int | None, offset: int) -> StepPage:
        """One page of a step's rollout groups. The default is the latest step."""
        with self._db.read() as session:
            query = select(Rollout.step, func.min(Rollout.end_byte), func.max(Rollout.end_byte)).group_by(Rollout.step)
            rows = session.execute(query.where(Rollout.run_id == find_run(session, caller, run_id).id))
            ends = {each: (first, last) for each, first, last in rows}
        step = max(ends, default=0) if step is None else step
        groups = self._groups(run_id, step, *ends[step]) if step in ends else []
        limit = max(PER_PAGE // max(map(len, groups), default=1), 1)
        with self._db.read() as session:
            shown = groups[offset : offset + limit]
            found = dict(_rollouts(session, run_id, [key for group in shown for key in group]))
        # The oldest rollouts may have been deleted since the groups were read.
        kept = ([found[key] for key in group if key in found] for group in shown)
        cursor = Cursor(offset=offset, limit=limit, total_count=len(groups))
        return StepPage(sorted(ends), step, list(filter(None, kept)), cursor)

    def _read_groups(self, run_id: str, step: int, first: int, last: int) -> list[list[int]]:
        """The keys of the rollouts in each of the step's groups.

        Rollouts are only appended, or deleted oldest first, so the keys `first` and `last` determine the result, which
        makes it safe to cache.
        """
        groups: dict[object, list[int]] = {}
        own = Rollout.run_id == run_id, Rollout.step == step, Rollout.end_byte.between(first, last)
        query = select(Rollout.end_byte, Rollout.body).where(*own).order_by(Rollout.end_byte)
        with self._db.read() as session:
            for key, body in session.execute(query):
                groups.setdefault(_group_of(pb.Rollout.FromString(body)) or key, []).append(key)
        return list(groups.values())


def is_context(segment: pb.Segment) -> bool:
    """Whether the model was given it. A part of a prompt may say what it is, as in `context/tool_call`."""
    return segment.role.partition("/")[0] == "context"


def _group_of(rollout: pb.Rollout) -> object:
    """The key to group by: the rollout's group name or, if it has none, its leading context segments."""
    return rollout.group or tuple(each.text for each in takewhile(is_context, rollout.segments))


def _rollouts(session: Session, run_id: str, keys: Sequence[int]) -> Iterator[tuple[int, pb.Rollout]]:
    query = select(Rollout.end_byte, Rollout.body).where(Rollout.run_id == run_id)
    for start in range(0, len(keys), KEYS_PER_QUERY):
        for key, body in session.execute(query.where(Rollout.end_byte.in_(keys[start : start + KEYS_PER_QUERY]))):
            yield key, pb.Rollout.FromString(body)
