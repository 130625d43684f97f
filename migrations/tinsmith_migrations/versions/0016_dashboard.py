"""What the dashboard needs: failed and waiting samples, a worker's failure to load, and rewritten curves."""

import sqlalchemy as sa
from alembic import op

revision = "0016"
down_revision = "0015"


def upgrade() -> None:
    op.add_column("workers", sa.Column("load_error", sa.String()))
    op.add_column("runs", sa.Column("metric_rewrites", sa.BigInteger(), nullable=False, server_default="0"))
    op.create_table(
        "sample_failures",
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("tenant_id", sa.String(), nullable=False),
        sa.Column("base_model", sa.String(), nullable=False),
        sa.Column("run_id", sa.String()),
        sa.Column("error_code", sa.BigInteger(), nullable=False),
        sa.Column("error_message", sa.String(), nullable=False),
        sa.Column("samples", sa.BigInteger(), nullable=False),
        sa.Column("last_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_sample_failures"),
    )
    for columns in ["run_id"], ["last_at"], ["tenant_id", "error_code", "last_at"]:
        op.create_index(f"ix_sample_failures_{'_'.join(columns)}", "sample_failures", columns)
    op.create_table(
        "sample_waits",
        sa.Column("replica", sa.String(), nullable=False),
        sa.Column("tenant_id", sa.String(), nullable=False),
        sa.Column("base_model", sa.String(), nullable=False),
        sa.Column("samples", sa.BigInteger(), nullable=False),
        sa.Column("since", sa.Double(), nullable=False),
        sa.Column("expires_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("replica", "tenant_id", "base_model", name="pk_sample_waits"),
    )
