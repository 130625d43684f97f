"""What the playground counts and ranks, copied from the bodies of comparisons into columns."""

import hashlib
import json
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0017"
down_revision = "0016"

_TEXTS = ("key_id", "texts_sha256", "model_a", "model_b")
_POSITIONS = ("position_a", "position_b")
_COMPARISONS = sa.table(
    "comparisons",
    sa.column("body", sa.JSON),
    sa.column("comparable", sa.Boolean),
    *map(sa.column, ("id", "created_at", *_TEXTS, *_POSITIONS)),
)
_POSITION = sa.text(
    "SELECT position FROM checkpoints WHERE run_id = :run AND kind = :kind AND name = :name AND created_at <= :asked"
)


def upgrade() -> None:
    for name in _TEXTS:
        op.add_column("comparisons", sa.Column(name, sa.String(), nullable=False, server_default=sa.text("''")))
    for name in _POSITIONS:
        op.add_column("comparisons", sa.Column(name, sa.BigInteger(), nullable=False, server_default=sa.text("0")))
    op.add_column("comparisons", sa.Column("comparable", sa.Boolean(), nullable=False, server_default=sa.false()))

    connection = op.get_bind()
    for id_ in connection.scalars(sa.select(_COMPARISONS.c.id)).all():
        this = _COMPARISONS.c.id == id_
        body, asked = connection.execute(sa.select(_COMPARISONS.c.body, _COMPARISONS.c.created_at).where(this)).one()
        connection.execute(_COMPARISONS.update().where(this).values(_columns(connection, body, asked)))

    op.drop_index("ix_comparisons_tenant_id", "comparisons")
    counted = ["tenant_id", "created_at", "id", "comparable", "texts_sha256"]
    op.create_index(
        "ix_comparisons_counted", "comparisons", [*counted, "model_a", "position_a", "model_b", "position_b"]
    )
    op.create_index("ix_comparisons_key_id_created_at", "comparisons", ["key_id", "created_at"])


def _columns(connection: sa.Connection, body: dict[str, Any], asked: float) -> dict[str, Any]:
    prompt, first, second = (text.replace("\r\n", "\n") for text in (body["prompt"], *body["replies"]))
    columns: dict[str, Any] = {
        "comparable": bool(first != second and first.strip() and second.strip()),
        "texts_sha256": hashlib.sha256(json.dumps([prompt, *sorted([first, second])]).encode()).hexdigest(),
    }
    for side, model in zip("ab", body["models"], strict=True):
        columns[f"model_{side}"] = model
        if "://" in model:
            run, kind, name = (path := model.partition("://")[2]).split("/")
            position = connection.scalar(_POSITION, {"run": run, "kind": kind, "name": name, "asked": asked})
            columns |= {f"model_{side}": f"tinsmith://{path}", f"position_{side}": position or 0}
    return columns
