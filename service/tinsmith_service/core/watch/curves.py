"""A run's metrics as curves that are small enough to draw, however many points they have."""

from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import bindparam, func, select
from sqlalchemy.orm import Session

from tinsmith_store.database import Database
from tinsmith_store.database.statement import Statement
from tinsmith_store.tables import SERVICE_METRICS as SERVICE_METRICS
from tinsmith_store.tables import Metric, Run

from ..common import threaded
from ..tenancy.access import Caller
from ..tenancy.ownership import find_overseen_run
from ..validation.checks import check_text, in_range

BUCKETS = 600
MOST_SPANS = 60
LAST_STEP = 2**63 - 1
ALARMS = "eval/alarm/"
"""A client raises a reward-hacking warning by logging a metric whose name is this prefix plus a word."""

_POINTS = select(Metric.name, Metric.step, Metric.value).where(Metric.run_id == bindparam("run"))
_POINTS = _POINTS.order_by(Metric.name.desc(), Metric.step.desc()).limit(1)
_LAST, _LAST_BEFORE = Statement(_POINTS), Statement(_POINTS.where(Metric.name < bindparam("after")))


class Point(NamedTuple):
    """A curve's last point."""

    step: int
    value: float
    rewrites: int
    """Changes whenever earlier points may have, so that a reader otherwise needs only those after its own last."""


class Span(NamedTuple):
    name: str
    start: int
    end: int


class Bucket(NamedTuple):
    """A summary of neighbouring points. `low` and `high` show spikes that the mean would hide."""

    first_step: int
    last_step: int
    points: int
    mean: float
    low: float
    high: float


class Curves:
    def __init__(self, db: Database) -> None:
        self._db = db

    @threaded
    def ends(self, caller: Caller, run_id: str) -> dict[str, Point]:
        """The last point of each curve, by name."""
        with self._db.read() as session:
            return _ends(session, find_overseen_run(session, caller, run_id))

    @threaded
    def read(self, caller: Caller, run_id: str, spans: Sequence[Span]) -> list[list[Bucket]]:
        in_range("the number of curves", len(spans), 1, MOST_SPANS)
        for span in spans:
            check_text("name", span.name)
            in_range("start", span.start, 0, LAST_STEP)
            in_range("end", span.end, 0, LAST_STEP)
        with self._db.read() as session:
            run = find_overseen_run(session, caller, run_id)
            return [_buckets(session, run.id, span) for span in spans]


def _buckets(session: Session, run_id: str, span: Span) -> list[Bucket]:
    within = Metric.run_id == run_id, Metric.name == span.name, Metric.step.between(span.start, span.end)
    # Two queries, since a lone min or max is a single index lookup.
    first, last = (session.scalar(select(edge(Metric.step)).where(*within)) for edge in (func.min, func.max))
    if first is None or last is None:
        return []
    bucket = ((Metric.step - first) // ((last - first) // BUCKETS + 1)).label("bucket")
    # Sum and count instead of avg: PostgreSQL's avg also sums squares, which can overflow.
    sums = func.min(Metric.step), func.max(Metric.step), func.count(), func.sum(Metric.value)
    query = select(bucket, *sums, func.min(Metric.value), func.max(Metric.value)).where(*within)
    rows = session.execute(query.group_by("bucket").order_by("bucket"))
    return [Bucket(start, end, count, total / count, low, high) for _, start, end, count, total, low, high in rows]


def _ends(session: Session, run: Run) -> dict[str, Point]:
    """The last point of each curve, with one index lookup per name, so the other points are never read."""
    ends, row = {}, _LAST.first(session, run=run.id)
    while row is not None:
        ends[row.name] = Point(row.step, row.value, run.metric_rewrites)
        row = _LAST_BEFORE.first(session, run=run.id, after=row.name)
    return dict(sorted(ends.items()))
