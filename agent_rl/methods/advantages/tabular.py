"""Advantages from a table of Q values for the states that a group has visited, which need no learned critic."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Annotated, NamedTuple

from pydantic import Field, FiniteFloat

from agent_rl.methods.advantages.base import Advantages, Groups, turn_rewards
from agent_rl.methods.advantages.turn import canonical_call, state_keys
from agent_rl.methods.registry import method
from agent_rl.methods.trees import Node, nodes_of
from agent_rl_proto.records import Episode
from agent_rl_storage.reward_floor import has_floor

_TOLERANCE = 1e-9
_Discount = Annotated[float, Field(ge=0, lt=1)]


class _Transition(NamedTuple):
    state: str
    action: str
    reward: float
    next_state: str | None


_Path = dict[Node, _Transition]


@method("advantage", reward_granularity="turns")
def tabular_q(groups: Groups, gamma: _Discount = 0.9) -> Advantages:
    """Gives each turn Q(s, a) - gamma * V(s), its gain over wasting a turn, by Q-iteration on its group's state keys.

    Q(s, a) is the mean of r + gamma * V(s') over the turns that took a in s, and V(s) is the highest Q in s. So a turn
    has a positive advantage if it is on the best path to a reward that the group's episodes make up between them.
    """
    advantages = {}
    for group in groups:
        transitions = {episode.id: list(_transitions(episode)) for episode in group}
        action_values, values = _q_iteration([step for own in transitions.values() for step in own], gamma, max)
        for key, own in transitions.items():
            gains = (action_values[step.state, step.action] - gamma * values[step.state] for step in own)
            advantages[key] = _without_iteration_error(gains, values)
    return advantages


@method("advantage", traits=["compares_groups"], reward_granularity="turns")
def batch_td(groups: Groups, gamma: _Discount = 0.9, initial_value: FiniteFloat | None = None) -> Advantages:
    """Gives each turn its Q value from batch TD(0) on its group, minus that of the others' turns in the same state.

    Q(s, a) is the mean of r + gamma * V(s') over the turns that took a in s, and V(s) is the mean Q of the turns in s.
    So a good action is not blamed for a later mistake that only its own episode made. In a state that no other episode
    reached, the baseline is gamma * V(s), the value of wasting a turn.

    With `initial_value`, V(s) also counts one imaginary turn that has this value. If it is positive, even a group
    with no success prefers a move that goes on to one that ends the episode with no reward.
    """
    prior = [] if initial_value is None else [initial_value]
    advantages = {}
    for group in groups:
        if len(group) == 1:
            advantages[group[0].id] = [0.0] * len(group[0].turns)
            continue
        nodes = nodes_of(group)
        paths = [dict(zip(nodes[episode.id], _transitions(episode), strict=True)) for episode in group]
        sampled = {node: step for path in paths for node, step in path.items()}  # A fork's copies count once.
        action_values, values = _q_iteration(list(sampled.values()), gamma, statistics.fmean, prior)
        for episode, own in zip(group, paths, strict=True):
            gains = []
            for node, step in own.items():
                peers = [action_values[step.state, sampled[peer].action] for peer in _peers(node, own, paths)]
                baseline = statistics.fmean(peers) if peers else gamma * values[step.state]
                gains.append(action_values[step.state, step.action] - baseline)
            advantages[episode.id] = _without_iteration_error(gains, values)
    return advantages


def _peers(node: Node, own: _Path, paths: list[_Path]) -> set[Node]:
    """Return one turn from each episode that was in the same state as this turn, and does not share it.

    The k-th visit to a state is paired with their k-th visit, or their last. Equal episodes then have no advantage,
    even if they waste turns.
    """

    def visits(path: _Path) -> list[Node]:
        return [other for other, step in path.items() if step.state == own[node].state]

    count = visits(own).index(node) + 1
    return {found[:count][-1] for path in paths if node not in path and (found := visits(path))}


def _without_iteration_error(gains: Iterable[float], values: dict[str | None, float]) -> list[float]:
    scale = max(map(abs, values.values()))
    return [gain if abs(gain) > 100 * _TOLERANCE * scale else 0.0 for gain in gains]


def _transitions(episode: Episode) -> Iterator[_Transition]:
    states: list[str] = list(state_keys(episode))
    for turn, state, reward, following in zip(
        episode.turns, states, turn_rewards(episode), [*states[1:], _state_at_turn_limit(episode)], strict=True
    ):
        message = episode.messages[turn.message_index]
        action = str(list(map(canonical_call, message.tool_calls))) if message.tool_calls else message.content
        yield _Transition(state, action, reward, following)


def _state_at_turn_limit(episode: Episode) -> str | None:
    """Return the state in which the turns ran out. A state key has no clock, so an action there is as good as ever.

    An episode that has a final reward or the reward floor has no such state, or stalling would earn more than ending.
    """
    key = episode.turns[-1].next_state
    could_go_on = episode.reason == "max_turns" and not episode.reward and not has_floor(episode)
    return f"state {key}" if could_go_on and key is not None else None


def _q_iteration(
    transitions: Sequence[_Transition],
    gamma: float,
    backup: Callable[[list[float]], float],
    prior: Sequence[float] = (),
) -> tuple[dict[tuple[str, str], float], dict[str | None, float]]:
    """Return Q by state and action, and V by state.

    V is the `backup` of `prior` and the Q values of a state's turns. A state that has neither is worth 0.
    """
    outcomes = defaultdict(list)
    for step in transitions:
        outcomes[step.state, step.action].append(step)
    states = {state for step in transitions for state in (step.state, step.next_state) if state is not None}
    values: dict[str | None, float] = {}
    while True:
        action_values = {
            pair: statistics.fmean(step.reward + gamma * values.get(step.next_state, 0.0) for step in steps)
            for pair, steps in outcomes.items()
        }
        by_state = {state: list(prior) for state in states}
        for step in transitions:
            by_state[step.state].append(action_values[step.state, step.action])
        before, values = values, {state: backup(own) for state, own in by_state.items() if own}
        change = max(abs(value - before.get(state, 0.0)) for state, value in values.items())
        if not change > _TOLERANCE * max(map(abs, values.values())):
            return action_values, values
