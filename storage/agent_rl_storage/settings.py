"""The `[replay]` section of a recipe."""

from agent_rl_proto.settings import Settings


class ReplaySettings(Settings):
    store: str | None = None
    """This run's store, as a path or a SQLAlchemy URL. By default, `replay.db` in the run's folder."""
