"""Alembic's entry point. `Database` passes it a connection that is already in a transaction."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], version_table="agent_rl_version")
context.run_migrations()
