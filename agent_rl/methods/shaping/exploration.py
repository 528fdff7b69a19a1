"""An exploration bonus, which ranks the episodes of a group in which none succeeded."""

from pydantic import NonNegativeFloat

from agent_rl.methods.advantages.base import Groups, turn_rewards
from agent_rl.methods.registry import method
from agent_rl.methods.shaping.base import Shaped
from agent_rl_proto.records import Episode


@method(
    "shaping",
    reward_granularity="turns",
    paper="Counting to Explore and Generalize in Text-based Games (Yuan and others, 2018)",
    adapted="This is its episodic discovery bonus. Only groups with no success get it, so that a detour to a success "
    "earns nothing.",
)
def discovery_bonus(groups: Groups, bonus: NonNegativeFloat = 0.05) -> Shaped:
    """In a group with no success, adds `bonus` to each turn that leads to a state key that is new to its episode.

    A turn that ends the episode gets none, or the policy would learn to lose instead of trying again.
    """
    return {
        episode.id: _with_bonus(episode, 0.0 if any(other.success for other in group) else bonus)
        for group in groups
        for episode in group
    }


def _with_bonus(episode: Episode, bonus: float) -> list[float]:
    seen: set[str | None] = {None}
    rewards = []
    for turn, reward in zip(episode.turns, turn_rewards(episode), strict=True):
        seen.add(turn.state)
        rewards.append(reward + bonus * (turn.next_state not in seen and not turn.done))
        seen.add(turn.next_state)
    return rewards
