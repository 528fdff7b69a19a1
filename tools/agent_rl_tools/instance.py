"""One episode's instance on a stateful service, from Open to Close."""

import asyncio
import logging
import math
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from typing import Any

from agent_rl_proto.records import Ending, Task, ToolCall
from agent_rl_proto.text import clean_text
from agent_rl_proto.v1 import tool_pb2
from agent_rl_proto.wire import ending_to_wire, task_to_wire
from agent_rl_tools.client import ServiceClient
from agent_rl_tools.errors import ToolUnavailable
from agent_rl_tools.results import ToolResult, first_observation_from_wire

logger = logging.getLogger(__name__)

_RENEWALS_PER_LEASE = 3


class Instance:
    def __init__(self, service: ServiceClient, opened: tool_pb2.OpenResponse) -> None:
        self.first_observation = first_observation_from_wire(opened)
        self._service = service
        self._id = opened.instance_id
        # The lock is fair, so requests go out in the order in which they were started.
        self._turn = asyncio.Lock()
        self._why_unusable: str | None = None
        self._renewal = asyncio.create_task(self._renew(opened.lease_s)) if opened.lease_s > 0 else None

    async def call(self, call: ToolCall) -> ToolResult:
        async with self._in_order():
            return await self._service.call(call, self._id)

    async def score(self, ending: Ending, final_text: str | None) -> dict[str, float]:
        request = tool_pb2.ScoreRequest(
            instance_id=self._id, ending=ending_to_wire(ending), final_text=final_text and clean_text(final_text)
        )
        async with self._in_order():
            response = await self._service.request("Score", request)
        for name, value in response.rewards.items():
            if not math.isfinite(value):
                raise ToolUnavailable(f"Score failed at {self._service.source}: the reward '{name}' is {value}.")
        # A protobuf map has no fixed order.
        return {clean_text(name): value for name, value in sorted(response.rewards.items())}

    async def close(self) -> None:
        self._why_unusable = f"The episode's instance at {self._service.source} is closed."
        if self._renewal is not None:
            self._renewal.cancel()
        await self._service.request("Close", tool_pb2.CloseRequest(instance_id=self._id))

    @asynccontextmanager
    async def _in_order(self) -> AsyncIterator[None]:
        async with self._turn:
            if self._why_unusable is not None:
                raise ToolUnavailable(self._why_unusable)
            yield

    async def _renew(self, lease_s: float) -> None:
        try:
            while True:
                await asyncio.sleep(lease_s / _RENEWALS_PER_LEASE)
                await self._service.request("Renew", tool_pb2.RenewRequest(instance_id=self._id))
        except ToolUnavailable as error:
            self._why_unusable = str(error)


@asynccontextmanager
async def open_instance(service: ServiceClient, episode_id: str, task: Task, seed: int) -> AsyncIterator[Instance]:
    """An instance that is closed exactly once, however the block ends."""
    request = tool_pb2.OpenRequest(episode_id=episode_id, task=task_to_wire(task), seed=seed % 2**32)

    async def open_() -> Instance:
        return Instance(service, await service.request("Open", request))

    opening = asyncio.create_task(open_())

    async def close_after_error() -> None:
        # A cancellation can arrive during Open, and only Open's response says what there is to close.
        await asyncio.wait([opening])
        if not opening.cancelled() and opening.exception() is None:
            try:
                await opening.result().close()
            except ToolUnavailable as error:
                # Raising would hide the error that ended the episode.
                logger.warning("%s", error)

    try:
        instance = await asyncio.shield(opening)
        yield instance
    except BaseException:
        await _despite_cancellation(close_after_error())
        raise
    await _despite_cancellation(instance.close())


async def _despite_cancellation(work: Coroutine[Any, Any, None]) -> None:
    """Finish the work, and only then pass on any cancellation that came meanwhile."""
    task = asyncio.create_task(work)
    cancellation = None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancellation = error
    if cancellation is not None:
        raise cancellation from task.exception()
    task.result()
