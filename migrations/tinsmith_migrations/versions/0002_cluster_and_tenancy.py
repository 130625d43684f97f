"""Workers' leases, quotas, usage, the life of keys, and the audit log."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    for quota in ("tokens_per_day", "open_runs", "queued_tokens", "storage_bytes", "calls_per_second"):
        op.add_column("tenants", sa.Column(quota, sa.BigInteger()))

    op.add_column("api_keys", sa.Column("name", sa.String(), nullable=False, server_default=""))
    op.add_column("api_keys", sa.Column("expires_at", sa.Double()))
    op.add_column("api_keys", sa.Column("revoked_at", sa.Double()))

    op.add_column("runs", sa.Column("key_id", sa.String(), nullable=False, server_default=""))
    op.add_column("runs", sa.Column("state_bytes", sa.BigInteger(), nullable=False, server_default="0"))
    op.add_column("runs", sa.Column("released_at", sa.Double()))
    op.add_column("runs", sa.Column("worker_id", sa.String()))
    op.add_column("runs", sa.Column("deaths", sa.BigInteger(), nullable=False, server_default="0"))
    op.add_column("runs", sa.Column("replay_attempts", sa.BigInteger(), nullable=False, server_default="0"))
    op.create_index(op.f("ix_runs_worker_id"), "runs", ["worker_id"])

    op.add_column("operations", sa.Column("key_id", sa.String(), nullable=False, server_default=""))
    op.add_column("operations", sa.Column("tokens", sa.BigInteger(), nullable=False, server_default="0"))
    op.add_column("operations", sa.Column("quota_limit", sa.BigInteger()))
    op.add_column("operations", sa.Column("retry_at", sa.Double()))
    op.create_index(op.f("ix_operations_finished_at"), "operations", ["finished_at"])

    op.add_column("checkpoints", sa.Column("key_id", sa.String(), nullable=False, server_default=""))

    op.create_table("installation", sa.Column("id", sa.String(), primary_key=True))
    op.create_table(
        "workers",
        sa.Column("id", sa.String(), primary_key=True),
        sa.Column("base_model", sa.String(), nullable=False),
        sa.Column("state", sa.String(), nullable=False),
        sa.Column("started_at", sa.Double(), nullable=False),
        sa.Column("expires_at", sa.Double(), nullable=False),
        sa.Column("alone", sa.String()),
    )
    op.create_table(
        "audit_events",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("at", sa.Double(), nullable=False),
        sa.Column("key_id", sa.String(), nullable=False),
        sa.Column("tenant_id", sa.String(), nullable=False),
        sa.Column("action", sa.String(), nullable=False),
        sa.Column("target", sa.String(), nullable=False),
        sa.Column("details", sa.JSON(), nullable=False),
        sa.ForeignKeyConstraint(["tenant_id"], ["tenants.id"], name=op.f("fk_audit_events_tenant_id")),
    )
    op.create_index(op.f("ix_audit_events_tenant_id"), "audit_events", ["tenant_id"])
    op.create_table(
        "usage",
        sa.Column("tenant_id", sa.String(), primary_key=True),
        sa.Column("hour", sa.BigInteger(), primary_key=True),
        sa.Column("key_id", sa.String(), primary_key=True),
        sa.Column("base_model", sa.String(), primary_key=True),
        sa.Column("prefill_tokens", sa.BigInteger(), nullable=False),
        sa.Column("sampled_tokens", sa.BigInteger(), nullable=False),
        sa.Column("trained_tokens", sa.BigInteger(), nullable=False),
    )
    op.create_table(
        "reservations",
        sa.Column("id", sa.String(), primary_key=True),
        sa.Column("tenant_id", sa.String(), nullable=False),
        sa.Column("tokens", sa.BigInteger(), nullable=False),
        sa.Column("expires_at", sa.Double(), nullable=False),
    )
    op.create_index(op.f("ix_reservations_tenant_id"), "reservations", ["tenant_id"])
    op.create_table(
        "counted_samples",
        sa.Column("id", sa.String(), primary_key=True),
        sa.Column("created_at", sa.Double(), nullable=False),
    )
