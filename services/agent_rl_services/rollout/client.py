"""The learner's side of the rollout service."""

import asyncio
from collections.abc import AsyncGenerator, Sequence

import grpc

from agent_rl_proto import wire
from agent_rl_proto.errors import RunStopped
from agent_rl_proto.records import Group
from agent_rl_proto.v1 import rollout_pb2 as pb
from agent_rl_proto.v1 import rollout_pb2_grpc

_GROUPS_A_REQUEST = 128
_BACK_OFF_S = 0.5


class RolloutClient:
    def __init__(self, channel: grpc.aio.Channel, run_id: str) -> None:
        self._stub = rollout_pb2_grpc.RolloutServiceStub(channel)
        self._run_id = run_id

    async def play(self, groups: Sequence[Group]) -> AsyncGenerator[pb.WatchResponse, None]:
        """Submit groups, and yield each episode's ending. Groups played before are reported, not played again."""
        batches = [groups[start : start + _GROUPS_A_REQUEST] for start in range(0, len(groups), _GROUPS_A_REQUEST)]
        try:
            # One batch is always submitted ahead, so that the slow end of another leaves nothing idle.
            ahead = await self._submit(batches[0]) if batches else []
            for following in [*batches[1:], []]:
                current, ahead = ahead, await self._submit(following) if following else []
                async for report in self._stub.Watch(pb.WatchRequest(group_ids=current)):
                    yield report
        except grpc.aio.AioRpcError as error:
            raise RunStopped(f"The rollout service failed: {error.details()}") from None

    async def _submit(self, groups: Sequence[Group]) -> list[str]:
        request = pb.SubmitRequest(run_id=self._run_id, groups=map(wire.group_to_wire, groups))
        while True:
            try:
                return list((await self._stub.Submit(request)).group_ids)
            except grpc.aio.AioRpcError as error:
                # gRPC uses the same status for a message over the size limit, which waiting would not cure.
                if error.code() != grpc.StatusCode.RESOURCE_EXHAUSTED or "waiting" not in (error.details() or ""):
                    raise
                await asyncio.sleep(_BACK_OFF_S)
