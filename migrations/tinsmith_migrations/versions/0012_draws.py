"""What a trainer needs to repeat the distributions that an episode's replies were drawn from."""

import sqlalchemy as sa
from alembic import op

revision = "0012"
down_revision = "0011"


def upgrade() -> None:
    op.add_column("episode_calls", sa.Column("drawn", sa.LargeBinary()))
