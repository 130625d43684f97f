"""What a run is for, how it ended, and its latest held-out metrics."""

from collections import defaultdict
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0013"
down_revision = "0012"

_RUNS = sa.table(
    "runs", sa.column("id"), sa.column("name"), sa.column("user_metadata", sa.JSON), sa.column("held_out", sa.JSON)
)
_LATEST = """SELECT run_id, name, step, value FROM metrics JOIN (
        SELECT run_id, name, MAX(step) AS step FROM metrics WHERE SUBSTR(name, 1, 5) = 'eval/' GROUP BY run_id, name
    ) AS latest USING (run_id, name, step) ORDER BY step DESC, LENGTH(name), name"""


def upgrade() -> None:
    for name in ("name", "sweep", "series", "ending", "ending_reason"):
        op.add_column("runs", sa.Column(name, sa.String()))
    for name in ("recorded_at", "ended_at"):
        op.add_column("runs", sa.Column(name, sa.Double()))
    op.add_column("runs", sa.Column("record", sa.LargeBinary()))
    op.add_column("runs", sa.Column("held_out", sa.JSON()))
    _copy_names(op.get_bind())
    _copy_held_out_metrics(op.get_bind())


def _copy_names(connection: sa.Connection) -> None:
    for id_, metadata in connection.execute(sa.select(_RUNS.c.id, _RUNS.c.user_metadata)).all():
        if (name := metadata.get("name")) and len(name) <= 256 and name.isprintable():
            connection.execute(_RUNS.update().where(_RUNS.c.id == id_).values(name=name))


def _copy_held_out_metrics(connection: sa.Connection) -> None:
    latest: dict[str, list[Any]] = defaultdict(list)
    for id_, name, step, value in connection.execute(sa.text(_LATEST)):
        latest[id_].append((name, [step, value]))
    for id_, points in latest.items():
        connection.execute(_RUNS.update().where(_RUNS.c.id == id_).values(held_out=dict(points[:64])))
