"""The advantage slot, whose methods take a batch's groups and return an advantage for each turn or each token."""

import itertools
import math
import random
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from agent_rl.methods.registry import INJECTED_ARGUMENTS, Method
from agent_rl.methods.trees import credited_once, with_branches
from agent_rl_proto.errors import UserError
from agent_rl_proto.records import Ending, Episode, Source
from agent_rl_storage.reward_floor import has_floor

Groups = Sequence[Sequence[Episode]]
Advantages = dict[str, list[float]]
"""One advantage for each turn, keyed by episode id."""

TurnAdvantage = float | list[float]
"""One number for the whole turn, or a list with one for each of its tokens."""
TokenAdvantages = Mapping[str, Sequence[TurnAdvantage]]
"""Advantages keyed by episode id, in which any turn may have one for each token."""

ByTurn = dict[str, list[float]]
Share = Annotated[float, Field(ge=0, le=1)]

GIVEN = "the dict"
"""The name, in error messages, of the advantage method that only returns values which the caller gave."""

_RELATIVE_TOLERANCE = 1e-12
_LIMITS = ("max_turns", "max_turn_tokens", "max_context_tokens")
# The other truncations that a policy can bring about. Those with `exit_` are in the exit statuses of SWE-agent's logs.
_CAUSED_BY_POLICY = re.compile(
    r"\b(max_observation_tokens|agent_timeout|mismatch|exit_(context|cost|command_timeout|total_execution_time))\b"
)


@dataclass(frozen=True)
class Batch:
    """A step's groups with their advantages, as a `weighted_sft` loss and a `transform_advantages` hook take them."""

    groups: Groups
    """The step's groups. Each is a list of episodes of one task."""
    advantages: TokenAdvantages
    """For each episode id, one advantage per turn. A turn's is a number, or a list with one number per token."""
    trained_turns: Collection[tuple[str, int]] = ()
    """The episode id and index of each turn that the loss applies to. Turns that were supplied as a prefix or copied
    from a fork parent are not included."""

    @property
    def episodes(self) -> list[Episode]:
        """The episodes of all the groups, as one list."""
        return [episode for group in self.groups for episode in group]


def trainable(groups: Groups, *, with_unscored: bool) -> list[list[Episode]]:
    """Return the comparable episodes or, `with_unscored`, every episode that has a turn."""
    return (
        [[episode for episode in group if episode.turns] for group in groups] if with_unscored else comparable(groups)
    )


def comparable(groups: Groups) -> list[list[Episode]]:
    """Return the episodes to train on and use in a baseline: scored ones, except demonstrations and probes."""
    kept = [
        [e for e in group if e.reward is not None and e.turns and e.source not in (Source.DEMONSTRATION, Source.PROBE)]
        for group in groups
    ]
    return [group for group in kept if group]


def is_terminal(episode: Episode) -> bool:
    """Return whether the value after the episode's last turn is 0, so that nothing is bootstrapped.

    Reaching a limit counts as terminal, because the policy could otherwise earn a critic's estimate of success by
    stalling. Any other truncation that the policy can cause is terminal too, unless a log gives the episode a
    `bootstrap_value`.
    """
    if episode.ending is not Ending.TRUNCATED or episode.reason in _LIMITS or has_floor(episode):
        return True
    return episode.bootstrap_value is None and bool(_CAUSED_BY_POLICY.search(episode.reason or ""))


def compute_advantages(
    method: Method, groups: Groups, metrics: dict[str, float] | None = None, **injected: Any
) -> TokenAdvantages:
    """Run an advantage method and check its result.

    If no learner provides values, the ones stored with the episodes are used, and the episodes count as on-policy.
    """
    groups = [group for group in trainable(with_branches(groups), with_unscored="unscored" in method.requires) if group]
    episodes = [episode for group in groups for episode in group]
    defaults: dict[str, Any] = {"metrics": {} if metrics is None else metrics, "targets": {}, "state": method.state}
    defaults |= {"is_offline": True, "progress": 0.0, "fresh": {episode.id for episode in episodes}}
    defaults |= {"chance": random.Random(0), "hidden_states": {}}
    defaults["log_ratios"] = {episode.id: [0.0] * len(episode.turns) for episode in episodes}
    if method.takes("values") and "values" not in injected:
        defaults["values"] = {episode.id: _stored_values(episode, method.name) for episode in episodes}
    if missing := [name for name in INJECTED_ARGUMENTS if method.takes(name) and name not in defaults | injected]:
        raise UserError(f"'{method.name}' needs {missing[0]}, which is available only during training.")
    advantages = checked_advantages(method(groups, **defaults | injected), episodes, method)
    return advantages if "shared_turns" in method.requires else credited_once(episodes, advantages)


def checked_advantages(result: Any, episodes: Iterable[Episode], method: Method) -> dict[str, list[TurnAdvantage]]:
    """Convert what a method returned to floats and lists of floats, or raise an error that says what is wrong."""
    advantages = {}
    for episode in episodes:
        try:
            advantages[episode.id] = _episode_advantages(result, episode)
        except ValueError as error:
            verb = "be" if method.name == GIVEN else "return"
            raise UserError(
                f"{method.key}: {method.name} must {verb} {{episode id: [a finite number for each turn]}}, where a "
                f"turn may have a list with one number per token instead. For episode {episode.id}, {error}."
            ) from None
    return advantages


def _episode_advantages(result: Any, episode: Episode) -> list[TurnAdvantage]:
    if not isinstance(result, Mapping):
        raise ValueError(f"there is nothing, because the result is of type {type(result).__name__}")
    try:
        values = _as_list(result[episode.id])
    except KeyError:
        raise ValueError("there is no entry") from None
    if values is None:
        raise ValueError("the entry is not a list")
    if len(values) != len(episode.turns):
        raise ValueError(f"the list's length is {len(values)}, and the number of turns is {len(episode.turns)}")
    advantages: list[TurnAdvantage] = []
    for number, (value, turn) in enumerate(zip(values, episode.turns, strict=True)):
        per_token = _as_list(value)
        if per_token is None:
            advantages.append(_finite(value, number))
        elif len(per_token) == len(turn.token_ids):
            advantages.append([_finite(own, number) for own in per_token] or 0.0)
        else:
            raise ValueError(
                f"the list for turn {number} has length {len(per_token)}, and its token count is {len(turn.token_ids)}"
            )
    return advantages


def _as_list(value: Any) -> list[Any] | None:
    """Return the items of a list, array, tensor or other iterable, or None for anything else."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping) else None


def _finite(value: Any, turn: int) -> float:
    with suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(number := float(value)):
            return number
    raise ValueError(f"turn {turn} has {value!r:.40}, which is not a finite number")


def map_advantages(function: Callable[[float], float], advantage: TurnAdvantage) -> TurnAdvantage:
    """Apply a function to a turn's advantage, or to each of its tokens' advantages."""
    return list(map(function, advantage)) if isinstance(advantage, list) else function(advantage)


def turn_mean(advantage: TurnAdvantage) -> float:
    return statistics.fmean(advantage) if isinstance(advantage, list) else advantage


def flatten(advantages: TokenAdvantages) -> list[float]:
    """Return every number in the advantages, whether it is for a turn or for a token."""
    turns = (advantage for own in advantages.values() for advantage in own)
    return [value for advantage in turns for value in (advantage if isinstance(advantage, list) else [advantage])]


def _stored_values(episode: Episode, method: str) -> list[float]:
    values = [turn.value for turn in episode.turns if turn.value is not None]
    if len(values) < len(episode.turns):
        raise UserError(f"'{method}' needs a value for each turn, and episode {episode.id} lacks one.")
    if is_terminal(episode):
        return [*values, 0.0]
    if episode.bootstrap_value is None:
        raise UserError(f"'{method}' needs a bootstrap_value for episode {episode.id}, which was truncated.")
    return [*values, episode.bootstrap_value]


def turn_rewards(episode: Episode) -> list[float]:
    """Return each turn's reward, with the episode's final reward added to the last turn's."""
    *earlier, last = (turn.reward for turn in episode.turns)
    return [*earlier, last + (episode.reward or 0.0)]


def returns_to_go(episode: Episode, gamma: float = 1.0) -> list[float]:
    """Return each turn's return-to-go, which is the discounted sum of its own reward and all later ones."""
    sums = itertools.accumulate(reversed(turn_rewards(episode)), lambda later, reward: reward + gamma * later)
    return list(sums)[::-1]


def seat_returns(episode: Episode, gamma: float) -> list[float]:
    """Return each turn's return-to-go for its seat. The discount applies once for each of the seat's own turns."""
    later: defaultdict[str | None, float] = defaultdict(float)
    returns = []
    for turn, reward in zip(episode.turns[::-1], turn_rewards(episode)[::-1], strict=True):
        later[turn.agent] = reward + gamma * later[turn.agent]
        returns.append(later[turn.agent])
    return returns[::-1]


def snap_to_zero(difference: float, returns: Iterable[float]) -> float:
    """Return 0 for a difference that is only a rounding error, which Adam would otherwise scale up to a full step."""
    return 0.0 if abs(difference) <= _RELATIVE_TOLERANCE * max(map(abs, returns)) else difference
