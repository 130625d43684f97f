"""Samplers that move on to the weights that their run publishes later."""

import sqlalchemy as sa
from alembic import op

revision = "0018"
down_revision = "0017"


def upgrade() -> None:
    op.add_column("samplers", sa.Column("inflight", sa.Boolean(), nullable=False, server_default=sa.false()))
    op.add_column("episode_calls", sa.Column("versions", sa.JSON(), nullable=True))
