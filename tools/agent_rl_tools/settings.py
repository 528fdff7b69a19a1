"""The `[tools]` section of a recipe."""

from typing import Literal

from pydantic import PositiveFloat, PositiveInt

from agent_rl_proto.settings import FilePath, Names, Settings


class SearchSettings(Settings):
    corpus: FilePath | None = None
    """The passages to search: JSON Lines or a JSON array."""
    top_k: PositiveInt = 3
    """The most results that one search returns."""
    unit: Literal["passage", "sentence"] = "passage"
    """Whether a result is a whole passage or one sentence of it."""


class ToolSettings(Settings):
    use: Names = []
    """The agent's tools: "search", "path/to/file.py" or "grpc://host:port"."""
    timeout_s: PositiveFloat = 30
    """The deadline of each request to a tool service, in seconds."""
    on_timeout: Literal["fail", "observe"] = "fail"
    """Whether a call that misses its deadline fails the episode, or is an error that the agent reads."""
    search: SearchSettings = SearchSettings()
    """The built-in search tool."""
