"""Alembic migrations of the database. The service applies them when it starts."""
