"""Shaping methods that bound, weight or rank the episodes' scores."""

import logging
import math
import statistics
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field, FiniteFloat, NonNegativeFloat, TypeAdapter, ValidationError

from agent_rl.methods.advantages.base import Groups, turn_rewards
from agent_rl.methods.registry import method
from agent_rl.methods.shaping.base import Shaped, total
from agent_rl.methods.signals import compare, margins_of, named_by_turn, signals_of
from agent_rl.tasks.mixture import key_in_environment
from agent_rl_proto.errors import UserError, suggest
from agent_rl_proto.records import Episode, Task
from agent_rl_services.chat.confidence import stated_confidence

if TYPE_CHECKING:
    from agent_rl.recipes.schema import Recipe

logger = logging.getLogger(__name__)

_SCORES: TypeAdapter[list[float]] = TypeAdapter(Annotated[list[FiniteFloat], Field(min_length=1)])
_WEIGHTS = TypeAdapter(dict[str, FiniteFloat])


def _validate_heron(recipe: "Recipe") -> str | None:
    if recipe.rollout.group_size == 1 and not recipe.offline_steps:
        return "it compares the episodes of a group, and rollout.group_size is 1."
    first, rank = recipe.learn.shaping[0], recipe.learn.shaping_params.get("heron", {}).get("rank", ())
    if first != "heron" and not {"reward", "-reward"} & set(rank):
        return f"it would discard the rewards that '{first}' has shaped. Put it first, or add 'reward' to its `rank`."
    return None


@method(
    "shaping",
    traits=["replaces_rewards"],
    paper="Reward Shaping to Mitigate Reward Hacking in RLHF",
    adapted="A task with no reference scores takes those of the first episodes that the run has of it.",
)
def par(groups: Groups, state: dict[str, Any], field: str = "reference_rewards") -> Shaped:
    """Replaces the reward with the probability of beating the task's reference episodes, which bounds it."""
    episodes = [episode for group in groups for episode in group]
    keys = {episode.id: key_in_environment(episode.task, episode.task.id) for episode in episodes}
    for episode in [e for e in episodes if e.task.data.get(field) is None and keys[e.id] not in state]:
        state.setdefault(keys[episode.id], []).append(total(episode))
    shaped = {}
    for episode in episodes:
        references = _task_field(episode.task, field, _SCORES, "a list of numbers") or state[keys[episode.id]]
        probability = statistics.fmean(_sigmoid(total(episode) - reference) for reference in references)
        shaped[episode.id] = _at_the_end(episode, probability)
    return shaped


@method("shaping", paper="Beyond Binary Rewards: Training LMs to Reason About Their Uncertainty")
def rlcr(groups: Groups, metrics: dict[str, float], unstated: Annotated[float, Field(le=-1)] = -2.0) -> Shaped:
    """Subtracts from the reward the squared error of the confidence that the answer states."""
    shaped, errors = {}, []
    for episode in (episode for group in groups for episode in group):
        confidence, correct = stated_confidence(episode), bool(episode.success)
        if confidence is None:
            shaped[episode.id] = total(episode) - correct + unstated
        else:
            errors.append((confidence - correct) ** 2)
            shaped[episode.id] = total(episode) - errors[-1]
    metrics["confidence_share"] = len(errors) / len(shaped)
    if errors:
        metrics["brier"] = statistics.fmean(errors)
    return shaped


@method(
    "shaping",
    traits=["named_rewards", "turn_credit"],
    reward_granularity="turns",
    paper="On Designing Effective RL Reward at Training Time for LLM Reasoning",
    adapted="A step is a turn. It has not been checked against the paper's code.",
)
def clip_delta(
    groups: Groups, score: str = "model", eta: FiniteFloat = 0.5, alpha: NonNegativeFloat = 0.2, clip: bool = True
) -> Shaped:
    """Turns the per-turn reward `score` into differences, so that extra turns earn nothing."""
    shaped = {}
    for episode in (episode for group in groups for episode in group):
        scores = named_by_turn(episode, score)
        # These are the amounts added to each turn's return. The last turn is judged by the outcome alone.
        gains = [*(min(own - eta, 0.0) if clip else own for own in scores[:-1]), 0.0, 0.0]
        shaped[episode.id] = [
            reward - scores[n] + alpha * (gains[n] - gains[n + 1]) for n, reward in enumerate(turn_rewards(episode))
        ]
    return shaped


@method(
    "shaping",
    traits=["named_rewards"],
    reward_granularity="seats",
    paper="Arithmetic Control of LLMs for Diverse User Preferences",
    adapted="This is DPA's reward, for any advantage and loss. The example `dpa_directions` is its training loop.",
)
def dpa(
    groups: Groups, state: dict[str, Any], weights: dict[str, FiniteFloat] | None = None, field: str = "weights"
) -> Shaped:
    """Takes a weighted sum of the named rewards. A task's own weights override the recipe's, and the default is 1."""
    shaped, weighted, seen = {}, set[str](), set[str]()
    for episode in (episode for group in groups for episode in group):
        own = (weights or {}) | (_task_field(episode.task, field, _WEIGHTS, "a table of numbers") or {})
        rewards = turn_rewards(episode)
        for part in episode.rewards:
            rewards[-1 if part.turn is None else part.turn] += (own.get(part.name, 1.0) - 1) * part.value
        shaped[episode.id] = rewards
        weighted.update(own)
        seen.update(part.name for part in episode.rewards)
    # A tool may give its reward only now and then, so this is not an error.
    for name in sorted(weighted - seen - set(state.get("checked", ()))):
        logger.warning("dpa: no episode so far has a reward named '%s'.%s", name, suggest(name, seen))
    state["checked"] = sorted(weighted.union(state.get("checked", ())))
    return shaped


@method(
    "shaping",
    traits=["replaces_rewards"],
    paper="Deep Reinforcement Learning from Hierarchical Weak Preference Feedback",
    adapted="The reward is the win rate in the group. `agent-rl reward train --rank` fits the paper's model.",
    validate=_validate_heron,
)
def heron(
    groups: Groups,
    rank: Annotated[tuple[str, ...], Field(min_length=1)] = ("success", "-turns"),
    margin: NonNegativeFloat = 0.0,
) -> Shaped:
    """Replaces the reward with the fraction of its group that an episode beats, on signals in order of priority."""
    signals = {episode.id: signals_of(episode, rank) for group in groups for episode in group}
    margins = margins_of(list(signals.values()), margin)
    shaped = {}
    for group in groups:
        for episode in group:
            net_wins = sum(compare(signals[episode.id], signals[other.id], margins) for other in group)
            shaped[episode.id] = _at_the_end(episode, 0.5 + net_wins / 2 / max(len(group) - 1, 1))
    return shaped


def _at_the_end(episode: Episode, reward: float) -> list[float]:
    """Put the whole reward on the last turn. A new total alone would leave the raw turn rewards in the returns."""
    return [0.0] * (len(episode.turns) - 1) + [reward]


def _sigmoid(x: float) -> float:
    return (1 + math.tanh(x / 2)) / 2


def _task_field(task: Task, field: str, kind: TypeAdapter[Any], described: str) -> Any:
    value = task.data.get(field)
    try:
        return None if value is None else kind.validate_python(value)
    except ValidationError:
        raise UserError(f"The '{field}' of task '{task.id}' must be {described}, not {value!r:.80}.") from None
