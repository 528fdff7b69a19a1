"""Runs each call id once."""

import asyncio
import functools
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any

from agent_rl_proto.v1.tool_pb2 import CallResponse


class CallMemory:
    """Every running call, and as many of the latest finished ones as the limits allow."""

    def __init__(self, max_calls: int = 10_000, max_bytes: int = 128 * 2**20) -> None:
        self._max_calls = max_calls
        self._max_bytes = max_bytes
        self._calls: dict[str, asyncio.Task[CallResponse]] = {}
        self._finished: deque[tuple[str, int]] = deque()
        self._bytes = 0

    def once(self, call_id: str, run: Callable[[], Coroutine[Any, Any, CallResponse]]) -> asyncio.Task[CallResponse]:
        """The task that runs this call, started now unless the id is remembered."""
        if call_id not in self._calls:
            self._calls[call_id] = asyncio.create_task(run())
            self._calls[call_id].add_done_callback(functools.partial(self._note_finished, call_id))
        return self._calls[call_id]

    def cancel_running(self) -> None:
        for call in self._calls.values():
            call.cancel()

    def _note_finished(self, call_id: str, call: asyncio.Task[CallResponse]) -> None:
        size = 0 if call.cancelled() or call.exception() else call.result().ByteSize()
        self._finished.append((call_id, size))
        self._bytes += size
        while len(self._finished) > self._max_calls or self._bytes > self._max_bytes:
            oldest_id, oldest_size = self._finished.popleft()
            del self._calls[oldest_id]
            self._bytes -= oldest_size
