"""Alembic's entry point. `Database.migrate` passes in a connection and owns its transaction."""

from alembic import context

from tinsmith_store.tables import Base

# The metadata lends its naming convention to constraints that a revision does not name.
connection = context.config.attributes["connection"]
context.configure(connection=connection, target_metadata=Base.metadata, transactional_ddl=True)
context.run_migrations()
