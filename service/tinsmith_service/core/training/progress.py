"""How far a run has come, from what its client logged and what its optimizer did."""

from typing import Any

from sqlalchemy import ColumnElement, Row, func, select
from sqlalchemy.orm import Session

from tinsmith.v1 import runs_pb2 as pb
from tinsmith_store.tables import SERVICE_METRICS, Metric, Run

_NORM, _SUMMED_LOSS = f"{SERVICE_METRICS}grad_norm", f"{SERVICE_METRICS}loss"


def _curve(name: str) -> ColumnElement[bool]:
    return (Metric.run_id == Run.id) & (Metric.name == name)


def _last(name: str, column: str = "step", skip: int = 0) -> ColumnElement[Any]:
    points = select(getattr(Metric, column)).where(_curve(name)).order_by(Metric.step.desc())
    return points.limit(1).offset(skip).scalar_subquery()


# Each value is one lookup in the index, however long the curves are.
_LATEST = select(
    Run.id,
    Run.record,
    _last("reward", "value").label("reward"),
    _last("reward").label("reward_step"),
    _last("reward", skip=1).label("reward_step_before"),
    func.coalesce(_last("loss", "value"), _last(_SUMMED_LOSS, "value")).label("loss"),
    _last("loss").label("loss_step"),
    _last("loss", skip=1).label("loss_step_before"),
    _last(_NORM).label("updates"),
    select(func.min(Metric.step)).where(_curve(_NORM)).scalar_subquery().label("first_update"),
)


def progress_of(session: Session, which: ColumnElement[bool]) -> dict[str, pb.Run]:
    """The steps, updates, loss and reward of the runs that match, by id."""
    fields = "loss", "loss_step", "reward", "reward_step", "updates"
    return {
        row.id: pb.Run(steps=_steps(row), **{name: getattr(row, name) for name in fields})
        for row in session.execute(_LATEST.where(which))
    }


def _steps(row: Row[*tuple[Any, ...]]) -> int:
    """A loop's step can be several updates, or none, so its own count goes first wherever it keeps one."""
    record = pb.RunRecord.FromString(row.record or b"")
    start, updates = record.start_step, row.updates or 0
    steps = {row.reward_step, row.reward_step_before, row.loss_step, row.loss_step_before} - {None}
    logged: int = max(steps, default=0)
    if logged and (record.HasField("planned_steps") or logged - 1 in steps):
        return max(logged, start)
    # An optimizer that was resumed brings a count with it, which need not be one of steps.
    inherited = max(start, (row.first_update or 1) - 1) if record.HasField("planned_steps") else start
    return max(logged, start + max(updates - inherited, 0))
