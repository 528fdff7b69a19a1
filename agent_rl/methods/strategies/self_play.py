"""Self-play, in which one policy takes every seat (player role) of a game, and each seat has its own baseline."""

import statistics
from collections import defaultdict
from typing import TYPE_CHECKING

from agent_rl.methods.advantages.base import Advantages, Groups, Share, seat_returns
from agent_rl.methods.advantages.normalize import Norm, normalize_among_peers
from agent_rl.methods.registry import method
from agent_rl.methods.strategies.base import Player
from agent_rl_proto.errors import UserError
from agent_rl_proto.records import Episode

if TYPE_CHECKING:
    from agent_rl.recipes.schema import Recipe

_PAPER = "MARS: Reinforcing Multi-Agent Reasoning of LLMs through Self-Play in Strategic Games (Yuan and others, 2025)"


def _validate_self_play(recipe: "Recipe") -> str | None:
    if recipe.rollout.group_size == 1:
        return "a seat is compared with the same seat in other games, so rollout.group_size must be 2 or more."
    return None


@method("strategy", traits=["seats"], paper=_PAPER, validate=_validate_self_play)
async def self_play(player: Player) -> list[Episode]:
    """Lets the policy take every seat that the environment names. Each seat sees only its own side of the game."""
    turns = [turn for episode in player.episodes for turn in episode.turns]
    if turns and not any(turn.agent for turn in turns):
        raise UserError(
            "learn.strategy: 'self_play' needs an environment that says whose turn it is, with ToolResult(seat=...). "
            f"None did in task '{player.episodes[0].task.id}'."
        )
    return []


@method(
    "advantage",
    traits=["compares_groups"],
    reward_granularity="seats",
    paper=_PAPER,
    adapted="It follows the paper's description. The authors' code also whitens over tokens, so its numbers differ.",
)
def mars(
    groups: Groups, metrics: dict[str, float], gamma: Share = 1.0, norm: Norm = "centre", pool_seats: bool = False
) -> Advantages:
    """Gives each turn its seat's return-to-go minus the mean over all of that seat's turns in the group."""
    advantages: Advantages = {}
    by_seat: defaultdict[str | None, list[float]] = defaultdict(list)
    for group in groups:
        returns = {episode.id: seat_returns(episode, gamma) for episode in group}
        seats = {e.id: [None if pool_seats else turn.agent for turn in e.turns] for e in group}
        advantages |= normalize_among_peers(group, returns, seats, norm)
        for episode in group:
            from_first_turn = dict(zip((t.agent for t in episode.turns[::-1]), returns[episode.id][::-1], strict=True))
            for seat, value in from_first_turn.items():
                by_seat[seat].append(value)
    metrics |= {f"return_of_{seat}": statistics.fmean(values) for seat, values in by_seat.items() if seat}
    return advantages
