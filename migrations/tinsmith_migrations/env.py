"""Alembic's entry point. `Database.upgrade` passes in a connection and owns its transaction."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], transactional_ddl=True)
context.run_migrations()
