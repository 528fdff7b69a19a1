"""Turns Python functions into tools that an agent can call."""

from agent_rl_tools.decorator import tool
from agent_rl_tools.errors import ToolUnavailable

__all__ = ["ToolUnavailable", "tool"]
