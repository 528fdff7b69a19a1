"""Trains the seeds of one experiment of `benchmarks/learning.py`, and summarizes their held-out scores."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agent_rl.blocking import run_blocking
from agent_rl.entrypoints.sweep import sweep_job
from agent_rl.run_dir.run_dir import RunDir
from agent_rl_proto.errors import RunStopped
from agent_rl_proto.series import EVAL
from agent_rl_services.scoring.comparison import PairedRewards, compare_rewards, interval_over_seeds
from agent_rl_storage.database import Database
from agent_rl_storage.queries import series_outcomes
from agent_rl_storage.run_folder import run_ids

Result = dict[str, Any]
Evaluation = tuple[RunDir, str]
"""A run, and the tag of one of its evaluations."""

_CURVE_POINTS = 6


@dataclass(frozen=True)
class Options:
    out: Path
    seeds: int
    assignments: Sequence[str]
    """The `--set` options, which every run gets."""
    xquad: Path

    def train(self, name: str, recipe: str | Path, *assignments: str) -> list[RunDir]:
        """Train each seed that has not finished in `out/name`, and return the runs of all seeds."""
        return self._sweep(range(self.seeds), name, recipe, assignments)

    def train_from(self, warm_ups: Sequence[RunDir], name: str, recipe: str | Path, *assignments: str) -> list[RunDir]:
        """Train each seed from the model of that seed's SFT run, so that several methods can start from one model."""
        runs = []
        for seed, warm_up in enumerate(warm_ups):
            start = [f"model.name={warm_up.path / 'model'}", "learn.clone_episodes=0"]
            runs += self._sweep([seed], name, recipe, [*start, *assignments])
        return runs

    def _sweep(self, seeds: Iterable[int], name: str, recipe: str | Path, assignments: Sequence[str]) -> list[RunDir]:
        grid = [f"seed={','.join(map(str, seeds))}"]
        runs = run_blocking(sweep_job(str(recipe), grid, [*assignments, *self.assignments], self.out / name, 1))["runs"]
        for run in runs:
            if run["error"]:
                raise RunStopped(f"{run['folder']} failed: {run['error']}")
        return [RunDir(Path(run["folder"])) for run in runs]


def gain_over_sft(runs: Sequence[RunDir]) -> Result:
    """Compare the final models with their own SFT warm-ups, over all seeds and for each."""
    result = compared([(run, _sft_tag(run)) for run in runs], [(run, "after") for run in runs])
    return result | {"seeds": list(map(_of_seed, runs)), "curve": curve(runs)}


def _sft_tag(run: RunDir) -> str:
    """Name the evaluation of the SFT model. A run with no warm-up of its own starts from that model."""
    return "after_cloning" if "after_cloning" in run.summary()["evaluations"] else "before"


def compared(baselines: Sequence[Evaluation], finals: Sequence[Evaluation]) -> Result:
    """Compare two evaluations for each seed. `gain_interval` is paired by task, on each task's mean over the seeds."""
    by_task, gains = defaultdict(list), []
    for baseline, final in zip(baselines, finals, strict=True):
        (first, floor), (second, other_floor) = _outcomes(*baseline), _outcomes(*final)
        paired = PairedRewards.of(first, second, min(floor, other_floor))
        gains.append(paired.summary()["difference"])
        for task, pair in paired.pairs.items():
            by_task[task].append(pair)
    means = [(statistics.fmean(a for a, _ in own), statistics.fmean(b for _, b in own)) for own in by_task.values()]
    comparison = compare_rewards(means)
    return {
        "sft": comparison["rewards"][0],
        "rl": comparison["rewards"][1],
        "gain": comparison["difference"],
        "gain_interval": comparison["difference_interval"],
        "gain_interval_over_seeds": interval_over_seeds(gains),
        "tasks": comparison["tasks"],
    }


def curve(runs: Sequence[RunDir]) -> list[float]:
    """Return the success rate of the training episodes in each sixth of a run, averaged over the seeds."""
    parts = defaultdict(list)
    for run in runs:
        rates = [line["success"] for line in run.metrics() if line.get("success") is not None]
        for step, rate in enumerate(rates):
            parts[step * _CURVE_POINTS // len(rates)].append(rate)
    return [statistics.fmean(rates) for _, rates in sorted(parts.items())]


def _of_seed(run: RunDir) -> Result:
    summary = run.summary()
    scores = {tag: score["reward"] for tag, score in summary["evaluations"].items()}
    environments = summary["comparison"]["by"].get("environment", {})
    return {
        "sft": scores[_sft_tag(run)],
        "rl": scores["after"],
        "gain": summary["gain"],
        "gain_interval": summary["gain_interval"],
        "below_best": max(scores.values()) - scores["after"],
        "held_out_curve": scores,
        "episodes": summary["episodes"],
        "minutes": summary["seconds"] / 60,
        **({"by_environment": environments} if environments else {}),
    }


def _outcomes(run: RunDir, tag: str) -> tuple[Any, float]:
    score = run.summary()["evaluations"][tag]
    with closing(Database(run.path)) as database:
        return series_outcomes(database, run_ids(run.path), EVAL.at_version(score["version"])), score["reward_floor"]
