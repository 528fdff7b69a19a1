"""The training loop: evaluate, clone demonstrations, learn from sampled episodes, evaluate again."""

import asyncio
import logging
import time
from dataclasses import dataclass
from typing import Any

from agent_rl.console import duration, format_episode
from agent_rl.learner.learner import Learner
from agent_rl.learner.objective import Objective, TrainingTurn
from agent_rl.runs import atomic
from agent_rl.runs.checkpoints import Checkpoints, Progress
from agent_rl.runs.demonstrations import Demonstrations
from agent_rl.runs.evaluation import play_held_out, summarise
from agent_rl.runs.folder import RunFolder
from agent_rl.runs.health import Unhealthy
from agent_rl.runs.reporting import StepLog, batch_metrics, describe_score, warn_if_no_signal
from agent_rl.runs.rollouts import Rollouts
from agent_rl.runs.setup import Setup
from agent_rl.tasks.order import task_at
from agent_rl_proto.errors import RunStopped
from agent_rl_proto.records import Group
from agent_rl_services.engines.local import LocalEngine
from agent_rl_services.models.model_thread import ModelThread
from agent_rl_storage import queries
from agent_rl_storage.writing import write_uses

logger = logging.getLogger(__name__)

_MOST_NONFINITE_STEPS = 3


@dataclass
class Trainer:
    setup: Setup
    objective: Objective
    learner: Learner
    engine: LocalEngine
    thread: ModelThread
    rollouts: Rollouts
    folder: RunFolder
    checkpoints: Checkpoints
    progress: Progress

    def __post_init__(self) -> None:
        self._settings = self.setup.recipe.learn
        self._demonstrations = Demonstrations(self.setup, self.rollouts)
        self._lap_started = time.monotonic()
        self._nonfinite_steps = 0

    async def run(self) -> dict[str, Any]:
        try:
            await self._publish()
            if "before" not in self.progress.evaluations:
                await self._evaluate("before")
            if self.progress.steps == 0 and self._settings.clone_episodes:
                await self._clone()
            log = StepLog("step", self._settings.steps)
            while self.progress.steps < self._settings.steps:
                metrics = await self._step()
                log.show(self.progress.steps, metrics, "reward", "success", "turns", "demonstration_share")
            example_id = await self._evaluate("after")
        except Unhealthy:
            self.folder.renew_run_id()  # Resuming should play these episodes again, not inherit their failures.
            raise
        finally:
            await self.thread.run(self._save)
        return await self._finish(example_id)

    async def _step(self) -> dict[str, Any]:
        recipe, tasks, step = self.setup.recipe, self.setup.train_tasks, self.progress.steps + 1
        positions = range((step - 1) * self._settings.tasks_per_step, step * self._settings.tasks_per_step)
        indices = [task_at(position, len(tasks), recipe.seed) for position in positions]
        size, temperature = recipe.rollout.group_size, recipe.rollout.temperature
        groups = await self.rollouts.collect(
            [
                Group(series="train", number=position, task=tasks[index], size=size, temperature=temperature)
                for position, index in zip(positions, indices, strict=True)
            ]
        )
        self.rollouts.guard.check_reward_works()
        unsolved = [index for index, group in zip(indices, groups, strict=True) if not any(e.success for e in group)]
        demonstrations = await self._demonstrations.for_tasks(unsolved) if self._settings.demonstration_weight else []

        metrics: dict[str, Any] = {"phase": "sample", "step": step}
        batch = self.objective.batch(groups, demonstrations, metrics)
        metrics |= batch_metrics(groups, batch) | {"sample_seconds": time.monotonic() - self._lap_started}
        warn_if_no_signal(step, groups, metrics)
        rate = self._settings.learning_rate * self._settings.rate_factor(step - 1, self._settings.steps)
        await self._update(batch, rate, metrics)
        return metrics

    async def _clone(self) -> None:
        episodes = await self._demonstrations.for_cloning(self._settings.clone_episodes)
        if not episodes:
            logger.warning("No demonstration could be derived from these tasks, so there is no cloning warm-up.")
            return
        size = self._settings.clone_batch_size
        batches = [episodes[start : start + size] for start in range(0, len(episodes), size)]
        log = StepLog("clone", len(batches))
        for demonstrations in batches[self.progress.clone_steps :]:
            metrics: dict[str, Any] = {"phase": "clone", "step": 0, "demonstrations": len(demonstrations)}
            rate = self._settings.clone_learning_rate or self._settings.learning_rate
            rate *= self._settings.rate_factor(self.progress.clone_steps, len(batches))
            await self._update(self.objective.cloning_batch(demonstrations), rate, metrics)
            log.show(self.progress.clone_steps, metrics, "loss")
        await self._evaluate("after_cloning")

    async def _update(self, batch: list[TrainingTurn], learning_rate: float, metrics: dict[str, Any]) -> None:
        for micro_batch in await self.thread.run(self.learner.begin, batch):
            await self.thread.run(self.learner.accumulate, micro_batch)
        uses = [(entry.episode.id, entry.number, entry.advantage) for entry in batch]
        await asyncio.to_thread(write_uses, self.rollouts.database, self.rollouts.run_id, metrics["step"], uses)
        if await self.thread.run(self._commit, learning_rate, metrics):
            await self._publish()
            self._nonfinite_steps = 0
        elif "nonfinite_gradient" in metrics:
            logger.warning("The gradient was not finite, so this step changed nothing.")
            self._nonfinite_steps += 1
            if self._nonfinite_steps == _MOST_NONFINITE_STEPS:
                raise RunStopped(
                    f"The gradient was not finite {_MOST_NONFINITE_STEPS} times running. Check the loss and rewards."
                )

    def _commit(self, learning_rate: float, metrics: dict[str, Any]) -> bool:
        """Weights, counters and the log move together, in one job that Ctrl-C cannot split."""
        changed, learned = self.learner.apply(learning_rate)
        progress = self.progress
        progress.version += changed
        progress.clone_steps += metrics["phase"] == "clone"
        progress.steps = metrics["step"]
        progress.episodes += metrics.get("episodes", 0)
        metrics |= learned | {
            "learning_rate": learning_rate,
            "version": progress.version,
            "seconds": self._lap(metrics["phase"]),
        }
        self.folder.log_metrics(metrics)
        if progress.updates % self._settings.checkpoint_every == 0:
            self._save()
        return changed

    async def _publish(self) -> None:
        await self.engine.publish(self.progress.version, self.learner.network.trained_weights())

    async def _evaluate(self, moment: str) -> str | None:
        """Score the held-out tasks, if there are any. Returns the id of the first episode."""
        if not self.setup.eval_tasks:
            return None
        await self.thread.run(self._save)
        outcomes = await play_held_out(self.setup, self.rollouts, f"eval-{self.progress.version}")
        self.progress.evaluations[moment] = summarise(outcomes)
        self._lap("eval")
        if moment != "after":
            logger.info("Held-out %s: %s", moment.replace("_", " "), describe_score(self.progress.evaluations[moment]))
        return outcomes[0].episode_id

    def _save(self) -> None:
        if self.progress.updates:
            self.checkpoints.save(self.progress)

    def _lap(self, phase: str) -> float:
        started, self._lap_started = self._lap_started, time.monotonic()
        self.progress.seconds[phase] = self.progress.seconds.get(phase, 0.0) + self._lap_started - started
        return self._lap_started - started

    async def _finish(self, example_id: str | None) -> dict[str, Any]:
        await self.thread.run(self._save_model)
        progress = self.progress
        summary = {
            "steps": progress.steps,
            "clone_steps": progress.clone_steps,
            "episodes": progress.episodes,
            "seconds": sum(progress.seconds.values()),
            "seconds_by_phase": progress.seconds,
            "eval_before": progress.evaluations.get("before", {}).get("reward"),
            "eval_after": progress.evaluations.get("after", {}).get("reward"),
            "evaluations": progress.evaluations,
            "model": str(self.folder.model),
        }
        self.folder.write_summary(summary)
        logger.info("\nTrained for %d steps in %s.", progress.steps, duration(sum(progress.seconds.values())))
        if example_id is None:
            logger.info("No tasks were held out, so there is no score.")
        else:
            example = await asyncio.to_thread(queries.episode, self.rollouts.database, example_id)
            logger.info("A held-out episode:\n%s", format_episode(example, whole_prompt=False))
        for moment, score in progress.evaluations.items():
            logger.info("Held-out %s: %s", moment.replace("_", " "), describe_score(score))
        logger.info("The model is in %s", self.folder.model)
        return summary

    def _save_model(self) -> None:
        with atomic.new_folder(self.folder.model) as partial:
            self.learner.network.module.save_pretrained(partial)
            self.setup.stage.tokenizer.pretrained.save_pretrained(partial)
