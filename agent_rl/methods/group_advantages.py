"""Advantages that compare whole episodes, and give each turn its episode's."""

import statistics
from collections.abc import Callable

from agent_rl.methods.advantages import Advantages, Groups, without_dust
from agent_rl.methods.registry import method


@method("advantage", "whole_groups")
def grpo(groups: Groups) -> Advantages:
    """The episode's reward as a z-score within its group."""
    return _centred(groups, scale=lambda rewards: 1 / (statistics.stdev(rewards) + 1e-6))


@method("advantage", "whole_groups", aggregation="constant")
def dr_grpo(groups: Groups) -> Advantages:
    """The episode's reward less its group's mean, with a constant loss denominator."""
    return _centred(groups, scale=lambda rewards: 1.0)


@method("advantage", "whole_groups")
def rloo(groups: Groups) -> Advantages:
    """The episode's reward less the mean of the others in its group."""
    return _centred(groups, scale=lambda rewards: len(rewards) / (len(rewards) - 1))


def _centred(groups: Groups, scale: Callable[[list[float]], float]) -> Advantages:
    advantages = {}
    for group in groups:
        rewards = [episode.total_reward or 0.0 for episode in group]
        mean, factor = statistics.fmean(rewards), scale(rewards) if len(group) > 1 else 0.0
        for episode, reward in zip(group, rewards, strict=True):
            advantages[episode.id] = [without_dust(reward - mean, rewards) * factor] * len(episode.turns)
    return advantages
