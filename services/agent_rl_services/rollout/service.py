"""`agent_rl.v1.RolloutService`."""

import asyncio
import json
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import grpc

from agent_rl_proto import rpc, wire
from agent_rl_proto.errors import UserError, describe
from agent_rl_proto.json_form import episode_to_json
from agent_rl_proto.records import Episode, Group
from agent_rl_proto.v1 import rollout_pb2 as pb
from agent_rl_proto.v1 import rollout_pb2_grpc
from agent_rl_services.rollout.worker import Worker
from agent_rl_storage import queries
from agent_rl_storage.queries import Outcome
from agent_rl_storage.work_queue import WorkQueue

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["RolloutService"].full_name
MAX_PENDING = 10_000
_POLL_S = 2.0

Context = grpc.aio.ServicerContext[Any, Any]


@asynccontextmanager
async def serve_rollouts(worker: Worker, queue: WorkQueue, max_pending: int = MAX_PENDING) -> AsyncIterator[str]:
    """Run a worker behind the service on loopback. Yields the address."""
    service = RolloutService(worker, queue, max_pending)
    try:
        async with rpc.serving(SERVICE_NAME, rollout_pb2_grpc.add_RolloutServiceServicer_to_server, service) as address:
            yield address
    finally:
        service.working.cancel()
        await asyncio.gather(service.working, return_exceptions=True)


class RolloutService(rollout_pb2_grpc.RolloutServiceServicer):
    def __init__(self, worker: Worker, queue: WorkQueue, max_pending: int) -> None:
        self._worker = worker
        self._queue = queue
        self._max_pending = max_pending
        self._watchers: set[asyncio.Queue[Outcome]] = set()
        self.working = asyncio.create_task(worker.run(self._announce))

    async def Submit(self, request: pb.SubmitRequest, context: Context) -> pb.SubmitResponse:
        if request.run_id != self._queue.run_id:
            await context.abort(grpc.StatusCode.NOT_FOUND, f"This service plays run '{self._queue.run_id}' only.")
        status = await asyncio.to_thread(self._queue.status)
        if status.pending >= self._max_pending:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, f"{status.pending} episodes are waiting already.")
        try:
            groups = [_checked(wire.group_from_wire(group)) for group in request.groups]
            group_ids = await asyncio.to_thread(self._queue.submit, groups)
        except (UserError, ValueError) as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        self._worker.wake()
        return pb.SubmitResponse(group_ids=group_ids)

    async def Watch(self, request: pb.WatchRequest, context: Context) -> AsyncIterator[pb.WatchResponse]:
        group_ids = list(request.group_ids)
        news: asyncio.Queue[Outcome] = asyncio.Queue()
        self._watchers.add(news)
        try:
            outcomes = await asyncio.to_thread(queries.outcomes, self._queue.database, group_ids)
            if unknown := set(group_ids) - {outcome.group_id for outcome in outcomes}:
                await context.abort(grpc.StatusCode.NOT_FOUND, f"There is no group '{min(unknown)}'.")
            waiting = {outcome.episode_id for outcome in outcomes}
            while waiting:
                for outcome in outcomes:
                    if outcome.ending and outcome.episode_id in waiting:
                        waiting.remove(outcome.episode_id)
                        yield await self._report(outcome, request.whole_episodes)
                outcomes = await self._next_outcomes(news, group_ids, context) if waiting else []
        finally:
            self._watchers.remove(news)

    async def Cancel(self, request: pb.CancelRequest, context: Context) -> pb.CancelResponse:
        episode_ids = await asyncio.to_thread(self._queue.cancel, list(request.group_ids))
        self._worker.abandon(episode_ids)
        return pb.CancelResponse(cancelled=len(episode_ids))

    async def Status(self, request: pb.StatusRequest, context: Context) -> pb.StatusResponse:
        status = await asyncio.to_thread(self._queue.status)
        return pb.StatusResponse(
            run_id=self._queue.run_id,
            pending=status.pending,
            running=status.running,
            ended=await asyncio.to_thread(queries.count_ended, self._queue.database, self._queue.run_id),
            dropped_writes=self._worker.writer.dropped_writes,
        )

    def _announce(self, episode: Episode) -> None:
        for news in self._watchers:
            news.put_nowait(Outcome.of(episode))

    async def _next_outcomes(
        self, news: asyncio.Queue[Outcome], group_ids: list[str], context: Context
    ) -> list[Outcome]:
        try:
            async with asyncio.timeout(_POLL_S):
                return [await news.get()]
        except TimeoutError:
            if self.working.done() and not self.working.cancelled() and (error := self.working.exception()):
                await context.abort(grpc.StatusCode.INTERNAL, f"The store broke: {describe(error.__cause__ or error)}")
            # Episodes also end where this worker does not see it: on a cancel, or in another worker.
            return await asyncio.to_thread(queries.outcomes, self._queue.database, group_ids)

    async def _report(self, outcome: Outcome, whole: bool) -> pb.WatchResponse:
        assert outcome.ending is not None
        report = pb.WatchResponse(
            episode_id=outcome.episode_id,
            group_id=outcome.group_id,
            ending=wire.ending_to_wire(outcome.ending),
            reason=outcome.reason,
            error=outcome.error,
            scored=outcome.total_reward is not None,
        )
        if whole:
            episode = await asyncio.to_thread(queries.episode, self._queue.database, outcome.episode_id)
            report.episode_json = json.dumps(episode_to_json(episode))
        return report


def _checked(group: Group) -> Group:
    if not re.fullmatch(r"[\w-]+", group.series) or group.size < 1 or not 0 <= group.temperature < float("inf"):
        raise UserError("A group needs a one-word series, a size of 1 or more and a temperature of 0 or more.")
    return group
