"""The SQL replay store."""

from agent_rl_storage.store import ReplayStore

__all__ = ["ReplayStore"]
