"""The default advantage, which assigns credit to each turn without a critic.

    A_t = G_t - (S + P) / (n + 1)

G_t is the return from turn t. S sums the returns of the n other episodes of the group from their first turn in
the same state. P, the mean of the others' returns from turn t (or their last), is a prior that dominates
when few states match. Nothing in the baseline depends on the turn's own action, so it adds no bias:
an episode that was forked from this one at or after turn t has that same action, and is not among the others.
"""

import hashlib
import json
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pydantic import NonNegativeFloat

from agent_rl.methods.advantages.base import Advantages, Groups, Share, seat_returns, snap_to_zero
from agent_rl.methods.advantages.normalize import normalize_among_peers
from agent_rl.methods.registry import method
from agent_rl.methods.trees import nodes_of
from agent_rl_proto.records import Episode, ToolCall
from agent_rl_storage.reward_floor import has_floor


@dataclass
class _Trajectory:
    """The turns of one agent in one episode."""

    episode_id: str
    turn_numbers: list[int]
    states: list[str]
    returns: list[float]

    def __post_init__(self) -> None:
        self.first_returns = dict(reversed(list(zip(self.states, self.returns, strict=True))))


@method("advantage", traits=["compares_groups"], reward_granularity="seats")
def turn(groups: Groups, metrics: dict[str, float], gamma: Share = 1.0) -> Advantages:
    """Gives each turn its return-to-go minus a leave-one-out baseline from episodes in the same state."""
    advantages = {episode.id: [0.0] * len(episode.turns) for group in groups for episode in group}
    later_turns_matched = []
    for group in groups:
        states, paths = {episode.id: list(state_keys(episode)) for episode in group}, nodes_of(group)
        nodes = {key: set(path) for key, path in paths.items()}
        for agent in dict.fromkeys(turn.agent for episode in group for turn in episode.turns):
            peers = [found for e in group if (found := _trajectory(e, agent, states[e.id], gamma))]
            largest = max(abs(value) for peer in peers for value in peer.returns)
            for own in peers:
                for t, number in enumerate(own.turn_numbers):
                    others = [peer for peer in peers if paths[own.episode_id][number] not in nodes[peer.episode_id]]
                    if not others:
                        continue
                    matches = _matching_returns(own, t, others)
                    prior = statistics.fmean(other.returns[min(t, len(other.returns) - 1)] for other in others)
                    baseline = (math.fsum(matches) + prior) / (len(matches) + 1)
                    advantages[own.episode_id][number] = snap_to_zero(own.returns[t] - baseline, [largest])
                    if t:
                        later_turns_matched.append(bool(matches))
    if later_turns_matched:
        metrics["matched_share"] = sum(later_turns_matched) / len(later_turns_matched)
    return advantages


@method("advantage", traits=["compares_groups"], reward_granularity="seats")
def turn_sil(
    groups: Groups, metrics: dict[str, float], gamma: Share = 1.0, weight: NonNegativeFloat = 1.0
) -> Advantages:
    """Adds to `turn` a self-imitation bonus for a turn whose own reward beats the mean of the turns in its state.

    The bonus is that difference times `weight` and a seat's mean number of turns. There is none for a turn whose return
    is below its state's mean, for an episode at the reward floor, or in a group that rewards only last turns.
    """
    advantages = turn(groups, metrics, gamma)
    for group in groups:
        rewards_by_seat = defaultdict(list)
        for episode in group:
            for taken in episode.turns:
                rewards_by_seat[episode.id, taken.agent].append(taken.reward)
        if not any(any(rewards[:-1]) for rewards in rewards_by_seat.values()):
            continue
        scale = weight * statistics.fmean(map(len, rewards_by_seat.values()))
        for key, gains in _imitated_gains(group, gamma).items():
            advantages[key] = [own + scale * gain for own, gain in zip(advantages[key], gains, strict=True)]
    return advantages


def _imitated_gains(group: Sequence[Episode], gamma: float) -> Advantages:
    """Return how far each turn's reward is above its state's mean, or 0 if its reward or its return is below it."""
    keys = {e.id: [(own.agent, state) for own, state in zip(e.turns, state_keys(e), strict=True)] for e in group}
    rewards = normalize_among_peers(group, {e.id: [own.reward for own in e.turns] for e in group}, keys, "centre")
    returns = normalize_among_peers(group, {e.id: seat_returns(e, gamma) for e in group}, keys, "centre")
    return {
        key: [max(reward, 0.0) if later >= 0 else 0.0 for reward, later in zip(rewards[key], returns[key], strict=True)]
        for key in (episode.id for episode in group if not has_floor(episode))
    }


def _matching_returns(own: _Trajectory, t: int, others: list[_Trajectory]) -> list[float]:
    if t == 0:
        return [other.returns[0] for other in others]
    return [other.first_returns[own.states[t]] for other in others if own.states[t] in other.first_returns]


def _trajectory(episode: Episode, agent: str | None, states: list[str], gamma: float) -> _Trajectory | None:
    numbers = [number for number, turn in enumerate(episode.turns) if turn.agent == agent]
    if not numbers:
        return None
    returns = seat_returns(episode, gamma)
    return _Trajectory(episode.id, numbers, [states[n] for n in numbers], [returns[n] for n in numbers])


def state_keys(episode: Episode) -> Iterator[str]:
    """Yield each turn's state key or, if it has none, a hash of every call and observation before it."""
    history, position = hashlib.blake2b(), 0
    for turn in episode.turns:
        for message in episode.messages[position : turn.message_index]:
            seen = (
                [canonical_call(call) for call in message.tool_calls]
                if message.role == "assistant"
                else message.content
            )
            history.update(json.dumps([message.role, seen, *(image.digest for image in message.images)]).encode())
        position = turn.message_index
        yield f"history {history.hexdigest()}" if turn.state is None else f"state {turn.state}"


def canonical_call(call: ToolCall) -> list[str]:
    try:
        return [call.name, json.dumps(json.loads(call.arguments), sort_keys=True)]
    except (ValueError, RecursionError):
        return [call.name, call.arguments]
