"""Carries requests to a tool service."""

from typing import Any, Protocol

import grpc
from google.protobuf.message import Message

from agent_rl_proto import rpc
from agent_rl_proto.v1 import tool_pb2_grpc
from agent_rl_tools.errors import ToolUnavailable


class DeadlineMissed(ToolUnavailable):
    """No answer came in time."""


class ConnectionLost(ToolUnavailable):
    """The service cannot be reached."""


class Transport(Protocol):
    async def send(self, method: str, request: Message) -> Any:
        """The response. Raises ToolUnavailable, with the cause, if there is none."""


class Connection:
    def __init__(self, address: str, timeout_s: float) -> None:
        self._channel = rpc.open_channel(address)
        self._stub = tool_pb2_grpc.ToolServiceStub(self._channel)
        self._timeout_s = timeout_s

    async def send(self, method: str, request: Message) -> Any:
        try:
            return await getattr(self._stub, method)(request, timeout=self._timeout_s)
        except grpc.aio.AioRpcError as error:
            if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
                raise DeadlineMissed(f"no answer within {self._timeout_s:g} s") from None
            failure = ConnectionLost if error.code() is grpc.StatusCode.UNAVAILABLE else ToolUnavailable
            raise failure(f"{error.details()} ({error.code().name})") from None

    async def close(self, grace_s: float | None = None) -> None:
        """Cancels the requests that are still in flight after `grace_s`."""
        await self._channel.close(grace_s)
