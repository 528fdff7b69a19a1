"""Serves plain tools over gRPC."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import Any

import grpc

from agent_rl_proto import rpc
from agent_rl_proto.v1 import tool_pb2, tool_pb2_grpc
from agent_rl_proto.wire import tool_to_wire
from agent_rl_tools.call_memory import CallMemory
from agent_rl_tools.function_tool import FunctionTool
from agent_rl_tools.results import ToolResult

SERVICE_NAME = "agent_rl.v1.ToolService"


@asynccontextmanager
async def serve_tools(tools: Iterable[FunctionTool], port: int = 0) -> AsyncIterator[str]:
    """Serve tools on loopback. Yields the address."""
    calls = CallMemory()
    servicer = _PlainTools(tools, calls)
    try:
        async with rpc.serving(
            SERVICE_NAME, tool_pb2_grpc.add_ToolServiceServicer_to_server, servicer, port
        ) as address:
            yield address
    finally:
        calls.cancel_running()


class _PlainTools(tool_pb2_grpc.ToolServiceServicer):
    def __init__(self, tools: Iterable[FunctionTool], calls: CallMemory) -> None:
        self._tools = {tool.spec.name: tool for tool in tools}
        self._calls = calls

    async def Describe(self, request: tool_pb2.DescribeRequest, context: object) -> tool_pb2.DescribeResponse:
        return tool_pb2.DescribeResponse(tools=[tool_to_wire(tool.spec) for tool in self._tools.values()])

    async def Call(
        self, request: tool_pb2.CallRequest, context: grpc.aio.ServicerContext[Any, Any]
    ) -> tool_pb2.CallResponse:
        call = self._calls.once(request.call_id or uuid.uuid4().hex, lambda: self._run(request))
        # Unlike a bare await, this leaves the call running if its client gives up, so that a repeat can join it.
        await asyncio.wait([call])
        failure = "it was cancelled" if call.cancelled() else call.exception()
        if failure is not None:
            # Clients read UNAVAILABLE as a lost connection and DEADLINE_EXCEEDED as their own deadline.
            await context.abort(grpc.StatusCode.INTERNAL, str(failure))
        return call.result()

    async def _run(self, request: tool_pb2.CallRequest) -> tool_pb2.CallResponse:
        if request.tool not in self._tools:
            return _error(f"There is no tool '{request.tool}'. The tools are: {', '.join(self._tools)}.")
        response = _response(await self._tools[request.tool].run(request.arguments_json))
        if (size := response.ByteSize()) > rpc.MAX_MESSAGE_BYTES:
            return _error(f"The result is too large: {size:,} bytes, and the limit is {rpc.MAX_MESSAGE_BYTES:,}.")
        return response


def _response(result: ToolResult) -> tool_pb2.CallResponse:
    return tool_pb2.CallResponse(parts=[tool_pb2.Part(text=result.text)], is_error=result.is_error)


def _error(message: str) -> tool_pb2.CallResponse:
    return _response(ToolResult(message, is_error=True))
