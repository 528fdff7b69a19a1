"""The sampler slot. Tasks come up in a shuffled order, and a task sampler chooses those that a step trains on."""

import random
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, Protocol

from pydantic import Field, PositiveInt

from agent_rl.methods.advantages.base import comparable, snap_to_zero, turn_rewards
from agent_rl.methods.registry import method
from agent_rl.tasks.mixture import key_in_environment
from agent_rl_proto.errors import UserError
from agent_rl_proto.readers.fields import find_field
from agent_rl_proto.records import Episode, Task

if TYPE_CHECKING:
    from agent_rl.recipes.schema import Recipe


Rounds = Annotated[int, Field(ge=2, le=1000)]


class Candidate(Protocol):
    """A task that is offered to the sampler. If the sampler returns False, the next task takes its place."""

    task: Task
    """The task on offer."""
    number: int
    """The task's position in the shuffled order."""
    round: int
    """The sampling round. It is 1 for a step's first `learn.tasks_per_step` candidates, 2 for the next as many, and so
    on."""
    chance: random.Random
    """A seeded random number generator for the sampler to use."""

    async def play(self) -> Sequence[Episode]:
        """Sample the group that would be trained on. It is sampled once, even if the sampler never calls this."""

    async def probe(self) -> Episode:
        """Sample one greedy episode, which is never trained on."""


def _validate_dapo(recipe: "Recipe") -> str | None:
    if recipe.rollout.group_size == 1:
        return "with rollout.group_size = 1 no group has unequal rewards, so it would drop them all."
    return None


@method(
    "sampler",
    traits=["drops_equal_groups"],
    validate=_validate_dapo,
    reward_granularity="seats",
    paper="DAPO: An Open-Source LLM Reinforcement Learning System at Scale",
    adapted="This is its dynamic sampling. The last round keeps any group, so that solved tasks cannot stall a run.",
)
async def dapo(candidate: Candidate, rounds: Rounds = 8) -> bool:
    """Drops each group whose rewards are all equal, and samples another task in its place."""
    return candidate.round >= rounds or _has_signal(await candidate.play())


def _has_signal(episodes: Sequence[Episode]) -> bool:
    """Return whether any seat's returns differ. A game's total over all seats is the same whoever wins."""
    returns: defaultdict[str | None, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
    for episode in (episode for group in comparable([episodes]) for episode in group):
        for turn, reward in zip(episode.turns, turn_rewards(episode), strict=True):
            returns[turn.agent][episode.id] += reward
    return any(snap_to_zero(max(own.values()) - min(own.values()), own.values()) for own in returns.values())


@method(
    "sampler",
    paper="The Reasoning Boundary Paradox: How Reinforcement Learning Constrains Language Models",
    adapted="Other tasks take the place of the solved ones, and the last of `rounds` keeps any.",
)
async def greedy_failures(candidate: Candidate, rounds: Rounds = 8) -> bool:
    """Trains only on tasks on which a greedy episode fails (SELF)."""
    return candidate.round >= rounds or not (await candidate.probe()).success


@method("sampler")
async def curriculum(
    candidate: Candidate,
    state: dict[str, Any],
    by: str = "",
    floor: Annotated[float, Field(ge=0.02, le=1)] = 0.1,
    window: PositiveInt = 4,
) -> bool:
    """Keeps a task with probability 4p(1 - p), where p is the recent success rate of it or of its category `by`."""
    kind = find_field(candidate.task.data, (by,))[1] if by else candidate.task.id
    if kind is None:
        raise UserError(f"learn.sampler_params.by: task '{candidate.task.id}' has no field '{by}'.")
    key = key_in_environment(candidate.task, str(kind))
    if recent := state.get(key):
        success = statistics.fmean(share for _, share in recent)
        if candidate.chance.random() >= max(4 * success * (1 - success), floor):
            return False
    if outcomes := [bool(episode.success) for episode in await candidate.play() if episode.reward is not None]:
        # Results are keyed by task number, so that neither the order in which groups end nor resuming changes them.
        known = dict(state.get(key, [])) | {candidate.number: statistics.fmean(outcomes)}
        state[key] = sorted(known.items())[-window:]
    return True
