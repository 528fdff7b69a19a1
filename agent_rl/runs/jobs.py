"""Train, evaluate and collect: each starts the services it needs and stops them again.

torch is imported only once the recipe's tasks, tools and rewards are known to be sound.
"""

import logging
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from pathlib import Path
from typing import Any

from agent_rl.learner.objective import Objective
from agent_rl.recipes.keys import defining_keys, fingerprint
from agent_rl.recipes.schema import Recipe
from agent_rl.runs.evaluation import play_held_out, summarise
from agent_rl.runs.folder import RunFolder
from agent_rl.runs.rollouts import Rollouts, open_rollouts
from agent_rl.runs.setup import Setup, set_up
from agent_rl_proto.errors import UserError
from agent_rl_proto.records import Group
from agent_rl_services.models.model_thread import ModelThread
from agent_rl_storage import queries
from agent_rl_storage.database import Database
from agent_rl_storage.store import STORE_FILE
from agent_rl_storage.work_queue import WorkQueue

logger = logging.getLogger(__name__)


async def train_job(recipe: Recipe, out: Path) -> dict[str, Any]:
    objective, folder = Objective(recipe), RunFolder(out)
    async with set_up(recipe) as setup:
        with folder.locked():
            folder.adopt(recipe, setup.tasks_fingerprint())
            store = recipe.replay.store or out / STORE_FILE
            with closing(Database(store, create=True)) as database, closing(ModelThread()) as thread:
                return await _train(setup, objective, folder, database, thread)


async def _train(
    setup: Setup, objective: Objective, folder: RunFolder, database: Database, thread: ModelThread
) -> dict[str, Any]:
    recipe = setup.recipe
    logger.info(
        "Training %s on %d tasks (%d held out) in %s",
        recipe.model.name,
        len(setup.train_tasks),
        len(setup.eval_tasks),
        folder.path,
    )
    from agent_rl.learner.learner import Learner
    from agent_rl.runs.checkpoints import Checkpoints
    from agent_rl.runs.trainer import Trainer
    from agent_rl_services.engines.local import LocalEngine
    from agent_rl_services.models.loading import load_network

    network = await thread.run(load_network, recipe.model, seed=recipe.seed)
    engine = LocalEngine(await thread.run(network.replica), setup.stage.tokenizer, recipe.engine, thread)
    learner = await thread.run(Learner, network, recipe.learn, recipe.rollout.temperature)
    checkpoints = Checkpoints(folder.checkpoints, learner)
    progress = await thread.run(checkpoints.restore)
    folder.rewind_metrics(progress.updates)
    if progress.updates:
        logger.info("Resuming after step %d.", progress.steps)
    if queries.newest_version(database, folder.run_id) > progress.version:
        # A crash lost the weights that sampled the last episodes, so those steps must be sampled again.
        WorkQueue(database, folder.run_id).cancel()
        folder.renew_run_id()
    async with open_rollouts(setup, engine, WorkQueue(database, folder.run_id)) as rollouts:
        return await Trainer(setup, objective, learner, engine, thread, rollouts, folder, checkpoints, progress).run()


async def evaluate_job(recipe: Recipe, samples: int) -> dict[str, Any]:
    async with set_up(recipe) as setup:
        if not setup.eval_tasks:
            raise UserError("No tasks are held out: set tasks.eval, or give tasks.train more tasks.")
        with tempfile.TemporaryDirectory(prefix="agent-rl-") as scratch:
            async with _sampling(setup, Path(scratch, STORE_FILE), "eval") as rollouts:
                return summarise(await play_held_out(setup, rollouts, "eval", samples))


async def rollout_job(recipe: Recipe, store: str) -> dict[str, Any]:
    """One group for each training task. The run's id follows from the recipe, so the same command resumes."""
    async with set_up(recipe) as setup:
        keys = {key: value for key, value in defining_keys(recipe).items() if not key.startswith(("learn.", "eval."))}
        size, temperature = recipe.rollout.group_size, recipe.rollout.temperature
        groups = [
            Group(series="rollout", number=number, task=task, size=size, temperature=temperature)
            for number, task in enumerate(setup.train_tasks)
        ]
        async with _sampling(setup, store, fingerprint([keys, setup.tasks_fingerprint()])) as rollouts:
            return summarise(await rollouts.play(groups, "Episodes"))


@asynccontextmanager
async def _sampling(setup: Setup, store: str | Path, run_id: str) -> AsyncIterator[Rollouts]:
    with closing(Database(store, create=True)) as database, closing(ModelThread()) as thread:
        from agent_rl_services.engines.local import LocalEngine
        from agent_rl_services.models.loading import load_network

        network = await thread.run(load_network, setup.recipe.model, trainable=False)
        engine = LocalEngine(network, setup.stage.tokenizer, setup.recipe.engine, thread)
        async with open_rollouts(setup, engine, WorkQueue(database, run_id)) as rollouts:
            yield rollouts
            rollouts.guard.check_reward_works()
