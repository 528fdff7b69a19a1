"""What a tool gives back."""

from collections.abc import Sequence
from dataclasses import dataclass

from agent_rl_proto.text import clean_text
from agent_rl_proto.v1 import tool_pb2


@dataclass(frozen=True)
class Image:
    media_type: str
    data: bytes


@dataclass(frozen=True)
class ToolResult:
    text: str
    images: tuple[Image, ...] = ()
    is_error: bool = False
    """The agent caused an error, and `text` says which."""
    reward: float | None = None
    """A reward for the turn that made the call."""
    state_key: str | None = None
    """Equal keys mean equal situations."""
    done: bool = False
    """The task is over."""


def result_from_wire(response: tool_pb2.CallResponse) -> ToolResult:
    return ToolResult(
        _text(response.parts),
        _images(response.parts),
        is_error=response.is_error,
        reward=response.reward if response.HasField("reward") else None,
        state_key=_state_key(response),
        done=response.done,
    )


def first_observation_from_wire(response: tool_pb2.OpenResponse) -> ToolResult:
    return ToolResult(_text(response.parts), _images(response.parts), state_key=_state_key(response))


def _text(parts: Sequence[tool_pb2.Part]) -> str:
    return clean_text("\n".join(part.text for part in parts if part.HasField("text")))


def _images(parts: Sequence[tool_pb2.Part]) -> tuple[Image, ...]:
    return tuple(Image(part.image.media_type, part.image.data) for part in parts if part.HasField("image"))


def _state_key(response: tool_pb2.CallResponse | tool_pb2.OpenResponse) -> str | None:
    return clean_text(response.state_key) if response.HasField("state_key") else None
