"""Workers that only train or only sample, and workers of several ranks."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.add_column("workers", sa.Column("role", sa.String(), nullable=False, server_default="both"))
    op.add_column("workers", sa.Column("ranks", sa.BigInteger(), nullable=False, server_default=sa.text("1")))
