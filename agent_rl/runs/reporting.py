"""What a training run measures and tells its user."""

import logging
from collections import Counter, deque
from collections.abc import Sequence
from typing import Any

from agent_rl.console import duration, number
from agent_rl.learner.objective import TrainingTurn
from agent_rl.methods.advantages import Groups, comparable
from agent_rl.runs.evaluation import mean, summarise
from agent_rl_proto.records import CallStatus, Ending
from agent_rl_storage.queries import Outcome

logger = logging.getLogger(__name__)

_EARLY_STEPS = 3


def batch_metrics(groups: Groups, batch: Sequence[TrainingTurn]) -> dict[str, Any]:
    """Demonstrations show only in their own two figures."""
    episodes = [episode for group in groups for episode in group]
    calls = [call for episode in episodes for turn in episode.turns for call in turn.calls]
    summary = summarise([Outcome.of(episode) for episode in episodes])
    scored = comparable(groups)
    demonstrations = {entry.episode.id for entry in batch if entry.is_demonstration}
    return {
        **{name: summary[name] for name in ("reward", "success", "episodes", "failed", "unscored", "truncated")},
        "turns": mean(len(episode.turns) for episode in episodes),
        "tool_calls": len(calls),
        "malformed_calls": sum(call.status is CallStatus.MALFORMED for call in calls),
        "cut_observations": sum(call.cut_tokens > 0 for call in calls),
        "equal_reward_share": mean(len({episode.total_reward for episode in group}) == 1 for group in scored),
        "groups_of_one": sum(len(group) == 1 for group in scored),
        "demonstrations": len(demonstrations),
        "demonstration_share": len(demonstrations) / max(len({entry.episode.id for entry in batch}), 1),
    }


def describe_score(score: dict[str, Any]) -> str:
    left_out = "".join(f", {score[name]} {name}" for name in ("failed", "unscored") if score[name])
    return f"reward {number(score['reward'])}, success {number(score['success'])} ({score['tasks']} tasks{left_out})"


class StepLog:
    """One line a step, with the time left at the recent pace."""

    def __init__(self, name: str, total: int) -> None:
        self._name = name
        self._total = total
        self._recent_seconds: deque[float] = deque(maxlen=10)

    def show(self, step: int, metrics: dict[str, Any], *columns: str) -> None:
        self._recent_seconds.append(metrics["seconds"])
        left = (self._total - step) * sum(self._recent_seconds) / len(self._recent_seconds)
        figures = "  ".join(f"{name} {metrics[name]:.2f}" for name in columns if metrics.get(name) is not None)
        position = f"{step:>{len(str(self._total))}}/{self._total}"
        logger.info("%s %s  %s  %.1fs  %s left", self._name, position, figures, metrics["seconds"], duration(left))


def warn_if_no_signal(step: int, groups: Groups, metrics: dict[str, Any]) -> None:
    """In the first steps, point out a limit so tight that the agent has little to learn from."""
    cut_short = Counter(e.reason for group in groups for e in group if e.ending is Ending.TRUNCATED)
    share, equal_share = cut_short.total() / metrics["episodes"], metrics["equal_reward_share"] or 0.0
    if step <= _EARLY_STEPS and share > 0.5 and equal_share > 0.5:
        logger.warning(
            "%.0f%% of episodes were truncated and %.0f%% of groups have equal rewards. Consider raising rollout.%s.",
            100 * share,
            100 * equal_share,
            cut_short.most_common(1)[0][0],
        )
