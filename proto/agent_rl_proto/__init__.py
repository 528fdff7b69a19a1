"""The records that every part of agent-rl shares, and their wire form."""

from agent_rl_proto.errors import UserError
from agent_rl_proto.records import Ending, Episode, Message, Task, ToolCall, Turn

__all__ = ["Ending", "Episode", "Message", "Task", "ToolCall", "Turn", "UserError"]
