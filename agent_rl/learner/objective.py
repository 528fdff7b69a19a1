"""Decides what an update learns from: which turns, under which loss, and with what weight."""

from collections.abc import Sequence
from dataclasses import dataclass

from agent_rl.methods.advantages import Groups, comparable, compute_advantages
from agent_rl.methods.registry import Method, find_method
from agent_rl.recipes.schema import Recipe
from agent_rl_proto.errors import UserError
from agent_rl_proto.records import Episode, Source, Turn


@dataclass(frozen=True, eq=False)
class TrainingTurn:
    episode: Episode
    number: int
    loss: Method
    advantage: float
    token_weight: float
    """Each token's share of the batch's loss. It is fixed here, so micro-batches only add up."""

    @property
    def turn(self) -> Turn:
        return self.episode.turns[self.number]

    @property
    def is_demonstration(self) -> bool:
        return self.episode.source is Source.DEMONSTRATION


class Objective:
    """A recipe's methods. Making one refuses a recipe that could not learn."""

    def __init__(self, recipe: Recipe) -> None:
        learn = self._settings = recipe.learn
        self._advantage = find_method("advantage", learn.advantage, learn.advantage_params)
        self._loss = find_method("loss", learn.loss, learn.loss_params)
        self._imitation = find_method("loss", "sft")
        self._aggregation = learn.aggregation or self._advantage.aggregation or "token_mean"
        self._token_budget = recipe.rollout.max_turn_tokens
        self._uses_advantages = "advantages" in self._loss.needs
        has_no_baseline = self._uses_advantages and "whole_groups" in self._advantage.needs
        if recipe.rollout.group_size == 1 and has_no_baseline and learn.steps and not learn.demonstration_weight:
            raise UserError(
                f"rollout.group_size = 1: '{learn.advantage}' compares episodes of one task, "
                "so every advantage would be 0."
            )

    def batch(self, groups: Groups, demonstrations: Sequence[Episode], metrics: dict[str, float]) -> list[TrainingTurn]:
        """Sampled turns under the recipe's loss, and demonstrations by weighted imitation."""
        episodes = [episode for group in comparable(groups) for episode in group]
        if self._uses_advantages:
            advantages = compute_advantages(self._advantage, groups, metrics)
        else:
            advantages = {episode.id: [float(bool(episode.success))] * len(episode.turns) for episode in episodes}
        sampled = [(episode, self._loss, advantages[episode.id]) for episode in episodes]
        return self._weighted(sampled + self._imitating(demonstrations, self._settings.demonstration_weight))

    def cloning_batch(self, demonstrations: Sequence[Episode]) -> list[TrainingTurn]:
        return self._weighted(self._imitating(demonstrations, 1.0))

    def _imitating(self, episodes: Sequence[Episode], weight: float) -> list[tuple[Episode, Method, list[float]]]:
        return [(episode, self._imitation, [weight] * len(episode.turns)) for episode in episodes]

    def _weighted(self, entries: list[tuple[Episode, Method, list[float]]]) -> list[TrainingTurn]:
        lengths = [[len(turn.token_ids) for turn in episode.turns] for episode, _, _ in entries]
        token_count, turn_count = sum(map(sum, lengths)), sum(map(len, lengths))
        batch = []
        for (episode, loss, advantages), turn_lengths in zip(entries, lengths, strict=True):
            for number, length in enumerate(turn_lengths):
                denominator = {
                    "token_mean": token_count,
                    "turn_mean": turn_count * length,
                    "episode_mean": len(entries) * sum(turn_lengths),
                    "constant": len(entries) * self._token_budget,
                }[self._aggregation]
                batch.append(TrainingTurn(episode, number, loss, advantages[number], 1 / denominator))
        return batch
