"""Workers that only train or only sample, workers of several ranks, and an index for their sweeps."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.add_column("workers", sa.Column("role", sa.String(), nullable=False, server_default="both"))
    op.add_column("workers", sa.Column("ranks", sa.BigInteger(), nullable=False, server_default=sa.text("1")))
    unstored = sa.text("blob IS NULL")
    op.create_index("ix_samplers_unstored", "samplers", ["run_id"], postgresql_where=unstored, sqlite_where=unstored)
