"""The advantage slot: the batch's whole groups in, one number a turn out."""

import math
from collections.abc import Iterable, Mapping, Sequence

from agent_rl.methods.registry import Method
from agent_rl_proto.errors import UserError
from agent_rl_proto.records import Episode, Source

Groups = Sequence[Sequence[Episode]]
Advantages = dict[str, list[float]]
"""By episode id."""

_DUST = 1e-12


def comparable(groups: Groups) -> list[list[Episode]]:
    """The episodes that may be trained on and enter a baseline: scored ones, and no demonstrations."""
    kept = [
        [e for e in group if e.reward is not None and e.turns and e.source is not Source.DEMONSTRATION]
        for group in groups
    ]
    return [group for group in kept if group]


def compute_advantages(method: Method, groups: Groups, metrics: dict[str, float] | None = None) -> Advantages:
    groups = comparable(groups)
    result = method(groups, metrics)
    advantages = {}
    for episode in (episode for group in groups for episode in group):
        try:
            values = [float(value) for value in result[episode.id]] if isinstance(result, Mapping) else []
        except (KeyError, TypeError, ValueError):
            values = []
        if len(values) != len(episode.turns) or not all(map(math.isfinite, values)):
            raise UserError(
                f"learn.advantage: {method.name} must return {{episode id: [a finite number for each turn]}}, "
                f"and did not for {episode.id}."
            )
        advantages[episode.id] = values
    return advantages


def without_dust(difference: float, returns: Iterable[float]) -> float:
    """0 for a difference that is only rounding, which Adam would otherwise scale up into a full step."""
    return 0.0 if abs(difference) <= _DUST * max(map(abs, returns)) else difference
