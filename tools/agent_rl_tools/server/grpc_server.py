"""The gRPC front end of the tool service, which forwards messages without parsing them."""

import asyncio
import functools
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from prometheus_client import Histogram

from agent_rl_proto.transport import rpc
from agent_rl_proto.transport.metrics_server import SECONDS_BUCKETS
from agent_rl_proto.transport.server_config import ServerConfig
from agent_rl_proto.v1 import tool_pb2
from agent_rl_tools.errors import StatusError
from agent_rl_tools.server.supervisor import supervising
from agent_rl_tools.settings import ToolSettings
from agent_rl_tools.wire import MAX_BATCH_BYTES, MAX_BATCH_CALLS, MAX_RESULT_BYTES, REQUESTS, SERVICE_NAME

Handler = Callable[[str, bytes, float], Awaitable[bytes]]
Context = grpc.aio.ServicerContext[Any, Any]
Answer = tool_pb2.CallManyResponse.Answer

_TIMEOUT_WITHOUT_DEADLINE_S = 120.0
_REQUEST_SECONDS = Histogram(
    "agent_rl_tool_request_seconds",
    "Requests that this tool service took.",
    ["method", "code"],
    buckets=SECONDS_BUCKETS,
)


@asynccontextmanager
async def serve_tools(settings: ToolSettings, server_config: ServerConfig) -> AsyncIterator[str]:
    """Serve every entry in `use`, and yield the service's URL."""
    async with supervising(settings) as supervisor, serve_handler(supervisor.handle, server_config) as address:
        yield rpc.url_of(address, server_config)


def serve_handler(handle: Handler, server_config: ServerConfig) -> AbstractAsyncContextManager[str]:
    return rpc.serving(SERVICE_NAME, _add_methods, handle, server_config)


def _add_methods(handle: Handler, server: grpc.aio.Server) -> None:
    methods: dict[str, Any] = {
        name: grpc.unary_unary_rpc_method_handler(functools.partial(_answer, handle, name)) for name in REQUESTS
    }
    methods["CallMany"] = grpc.unary_stream_rpc_method_handler(functools.partial(_answer_many, handle))
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE_NAME, methods)])


async def _answer(handle: Handler, method: str, request: bytes, context: Context) -> bytes:
    try:
        return await _timed(handle, method, request, context.time_remaining())
    except StatusError as error:
        await context.abort(grpc.StatusCode[error.code], error.details)


async def _answer_many(handle: Handler, request: bytes, context: Context) -> None:
    try:
        calls, timeout_s = tool_pb2.CallManyRequest.FromString(request).calls, context.time_remaining()
    except DecodeError:
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "The request is not a CallManyRequest.")
    if len(calls) > MAX_BATCH_CALLS:
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"CallMany takes at most {MAX_BATCH_CALLS} calls.")

    async def answer(index: int, call: bytes) -> Answer:
        try:
            return Answer(index=index, response=await _timed(handle, "Call", call, timeout_s))
        except StatusError as error:
            return Answer(index=index, code=error.code, details=error.details)

    running = {asyncio.create_task(answer(index, call)) for index, call in enumerate(calls)}
    try:
        while running:
            ended, running = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
            answers = [task.result() for task in ended]
            fit_together = sum(answer.ByteSize() for answer in answers) <= MAX_BATCH_BYTES
            for batch in [answers] if fit_together else [[answer] for answer in answers]:
                await context.write(tool_pb2.CallManyResponse(answers=batch).SerializeToString())
    finally:
        for task in running:
            task.cancel()


async def _timed(handle: Handler, method: str, request: bytes, timeout_s: float | None) -> bytes:
    started, code = time.monotonic(), "CANCELLED"
    try:
        response = await handle(method, request, timeout_s or _TIMEOUT_WITHOUT_DEADLINE_S)
        if len(response) > MAX_RESULT_BYTES:  # Left to gRPC, it would fail every call that shares its CallMany.
            raise StatusError.too_large(len(response), MAX_RESULT_BYTES)
        code = "OK"
        return response
    except StatusError as error:
        code = error.code
        raise
    finally:
        _REQUEST_SECONDS.labels(method, code).observe(time.monotonic() - started)
