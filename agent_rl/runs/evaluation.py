"""Scores a policy on held-out tasks."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from agent_rl.runs.rollouts import Rollouts
from agent_rl.runs.setup import Setup
from agent_rl_proto.records import Ending, Group
from agent_rl_storage.queries import Outcome


async def play_held_out(setup: Setup, rollouts: Rollouts, series: str, samples: int = 1) -> list[Outcome]:
    temperature = setup.recipe.eval.temperature
    if temperature is None:
        temperature = 0.0 if samples == 1 else setup.recipe.rollout.temperature
    groups = [
        Group(series=series, number=number, task=task, size=samples, temperature=temperature)
        for number, task in enumerate(setup.eval_tasks)
    ]
    return await rollouts.play(groups, "Held-out tasks")


def summarise(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """Means are over the scored episodes. Those that failed or went unscored are counted beside them."""
    scored = [outcome for outcome in outcomes if outcome.total_reward is not None]
    successes: defaultdict[str, list[bool]] = defaultdict(list)
    for outcome in scored:
        successes[outcome.group_id].append(bool(outcome.success))
    failed = sum(outcome.ending is Ending.FAILED for outcome in outcomes)
    return {
        "tasks": len({outcome.group_id for outcome in outcomes}),
        "episodes": len(outcomes),
        "failed": failed,
        "unscored": len(outcomes) - len(scored) - failed,
        "truncated": sum(outcome.ending is Ending.TRUNCATED for outcome in outcomes),
        "reward": mean(outcome.total_reward or 0.0 for outcome in scored),
        "success": mean(bool(outcome.success) for outcome in scored),
        "pass_at_k": {
            str(k): mean(pass_at_k(len(tries), sum(tries), k) for tries in successes.values() if len(tries) >= k)
            for k in range(1, max(map(len, successes.values()), default=1) + 1)
        },
    }


def pass_at_k(tries: int, successes: int, k: int) -> float:
    """The chance that k of the tries, drawn without replacement, include a success."""
    return 1 - math.comb(tries - successes, k) / math.comb(tries, k)


def mean(values: Iterable[float]) -> float | None:
    listed = list(values)
    return statistics.fmean(listed) if listed else None
