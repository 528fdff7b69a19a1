"""The gRPC set-up that both services and their clients share."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

MAX_MESSAGE_BYTES = 64 * 2**20
_SIZE_LIMITS = [
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
]


@asynccontextmanager
async def serving(
    name: str, add_servicer: Callable[[Any, grpc.aio.Server], None], servicer: object, port: int = 0
) -> AsyncIterator[str]:
    """Serve one service on loopback, with health checks and reflection. Yields its address."""
    server = grpc.aio.server(options=[*_SIZE_LIMITS, ("grpc.so_reuseport", 0)])
    add_servicer(servicer, server)
    checks = health.aio.HealthServicer()
    await checks.set(name, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    reflection.enable_server_reflection([name, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    port = server.add_insecure_port(f"127.0.0.1:{port}")
    await server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        await server.stop(grace=None)


def open_channel(address: str) -> grpc.aio.Channel:
    """A direct channel, whatever `http_proxy` says, that reconnects soon after a service restarts."""
    reconnects = [("grpc.initial_reconnect_backoff_ms", 100), ("grpc.max_reconnect_backoff_ms", 2000)]
    return grpc.aio.insecure_channel(address, options=[*_SIZE_LIMITS, *reconnects, ("grpc.enable_http_proxy", 0)])
