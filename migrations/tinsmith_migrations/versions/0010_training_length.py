"""A limit on training that the KV cache does not lower."""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    op.add_column("models", sa.Column("training_length", sa.BigInteger()))
