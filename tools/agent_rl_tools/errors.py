"""The failure that is not the agent's fault."""


class ToolUnavailable(Exception):
    """Infrastructure broke. The episode fails, and is never scored or trained on."""
