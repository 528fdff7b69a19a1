"""Gets episodes played: it asks the rollout service over gRPC, and reads the results from the store."""

import asyncio
import logging
import secrets
import sys
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager

from rich.console import Console
from rich.progress import Progress

from agent_rl.recipes.keys import as_table
from agent_rl.runs.health import EpisodeGuard
from agent_rl.runs.setup import Setup
from agent_rl_proto import rpc
from agent_rl_proto.records import Episode, Group
from agent_rl_proto.wording import counted
from agent_rl_services.engines.base import Engine
from agent_rl_services.rollout.client import RolloutClient
from agent_rl_services.rollout.service import serve_rollouts
from agent_rl_services.rollout.store_client import StoreClient
from agent_rl_services.rollout.teacher import Teacher
from agent_rl_services.rollout.worker import Worker
from agent_rl_storage import queries
from agent_rl_storage.queries import Outcome
from agent_rl_storage.work_queue import WorkQueue

logger = logging.getLogger(__name__)


class Rollouts:
    def __init__(self, client: RolloutClient | StoreClient, queue: WorkQueue) -> None:
        self._client = client
        self.database = queue.database
        self.run_id = queue.run_id
        self.guard = EpisodeGuard()

    async def watch(self, groups: Sequence[Group], *, warn: bool = False) -> AsyncGenerator[str, None]:
        """Play whatever of the groups the store lacks. As each episode ends, yields the id of its group."""
        stored = await asyncio.to_thread(queries.outcomes, self.database, self._ids(groups))
        earlier = {outcome.episode_id for outcome in stored if outcome.ending}
        if warn and (lost := sum(outcome.total_reward is None for outcome in stored if outcome.ending)):
            logger.warning(
                "%s failed or went unscored earlier, and will not be played again.", counted(lost, "stored episode")
            )
        async with aclosing(self._client.play(groups)) as reports:
            async for report in reports:
                if report.episode_id not in earlier and report.reason != "interrupted":
                    self.guard.observe(report)
                yield report.group_id

    async def play(self, groups: Sequence[Group], label: str) -> list[Outcome]:
        """A terminal shows a progress bar meanwhile."""
        with Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as progress:
            bar = progress.add_task(label, total=sum(group.size for group in groups))
            async for _ in self.watch(groups, warn=True):
                progress.advance(bar)
        return await asyncio.to_thread(queries.outcomes, self.database, self._ids(groups))

    async def collect(self, groups: Sequence[Group]) -> list[list[Episode]]:
        async for _ in self.watch(groups):
            pass
        return await asyncio.to_thread(queries.episodes_by_group, self.database, self._ids(groups))

    async def release_copies(self, group_ids: Sequence[str]) -> None:
        """Of the environments of groups that have ended. Outside workers cannot be told, and drop their oldest."""
        if isinstance(self._client, RolloutClient):
            await self._client.cancel(group_ids)

    def _ids(self, groups: Sequence[Group]) -> list[str]:
        return [group.id_in(self.run_id) for group in groups]


async def register(setup: Setup, queue: WorkQueue) -> None:
    await asyncio.to_thread(queue.register, as_table(setup.recipe))


@asynccontextmanager
async def open_rollouts(setup: Setup, engine: Engine | Teacher, queue: WorkQueue) -> AsyncIterator[Rollouts]:
    """Start the rollout service in this process, and connect to it."""
    await register(setup, queue)
    await asyncio.to_thread(queue.park)
    worker = Worker(setup.stage, engine, queue, setup.recipe.seed)
    token = secrets.token_urlsafe()  # Other users of this machine can reach loopback too.
    async with serve_rollouts(worker, token=token) as address, rpc.open_channel(address, token=token) as channel:
        yield Rollouts(RolloutClient(channel, queue.run_id, setup.recipe.rollout.concurrency), queue)
