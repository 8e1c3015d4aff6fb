"""Alembic runs this file. The caller's transaction covers all steps, or none."""

from alembic import context

from kvbaton_router.store.migrations import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
