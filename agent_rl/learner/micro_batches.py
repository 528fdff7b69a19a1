"""Packs turns into prefix trees that fit a token budget, and reads their log-probabilities off the model."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from agent_rl.learner.objective import PlacedTurn
from agent_rl_services.models.network import Network
from agent_rl_services.models.tree import TokenTree, shared_length

Entry = TypeVar("Entry", bound=PlacedTurn)

AFFORDABLE_TOKENS = 2048
"""Up to here, saving memory is not worth computing anything twice, whatever the budget."""
_PASS_COST = 32
"""A further pass takes about as long as this many tokens."""
_MASKED = -1e4
"""A log-probability below this is of a token that the model rules out."""


@dataclass(frozen=True)
class Scores:
    """One entry for each of the turns' own tokens, end to end."""

    logprobs: Tensor
    entropies: Tensor
    is_likeliest: Tensor
    features: Tensor | None
    """The hidden state from which the token was predicted."""
    divergences: Tensor | None = None
    """KL(another network, this one) over the whole vocabulary."""
    vocabulary_means: Tensor | None = None
    """The mean log-probability of all that could have stood there."""


@dataclass(frozen=True)
class MicroBatch(Generic[Entry]):
    turns: list[Entry]
    tree: TokenTree

    @property
    def lengths(self) -> list[int]:
        return [len(entry.turn.token_ids) for entry in self.turns]

    def spans(self) -> list[tuple[Entry, slice]]:
        """Where each turn's tokens stand in the scores."""
        ends = itertools.pairwise(itertools.accumulate(self.lengths, initial=0))
        return [(entry, slice(*span)) for entry, span in zip(self.turns, ends, strict=True)]

    def score(
        self,
        network: Network,
        temperature: float,
        *,
        entropy_gradient: bool = False,
        features: bool = False,
        against: Network | None = None,
        vocabulary: bool = False,
    ) -> Scores:
        turns = [entry.turn for entry in self.turns]
        # A token is predicted at the node before it. Episodes that share that node share its logits.
        nodes = np.concatenate(
            [path[turn.context.size - 1 :] for turn, path in zip(turns, self.tree.paths, strict=True)]
        )
        distinct_nodes, row_of_token = np.unique(nodes, return_inverse=True)
        with network.recording_features() as recorded:
            logits = self._logits(network, distinct_nodes.tolist())
        distributions = (logits if temperature == 1 else logits / temperature).log_softmax(-1)
        with torch.set_grad_enabled(entropy_gradient):
            entropies = -(distributions.exp() * distributions).sum(-1)
        rows = torch.from_numpy(row_of_token).to(logits.device)
        tokens = torch.tensor([token for turn in turns for token in turn.token_ids], device=logits.device)
        # Some models compute logits for every node.
        states = recorded[0][rows if len(recorded[0]) == len(logits) else torch.from_numpy(nodes)] if features else None
        divergences = means = None
        if against is not None:
            with torch.no_grad():
                other = (self._logits(against, distinct_nodes.tolist()) / temperature).log_softmax(-1)
            divergences = (other.exp() * (other - distributions)).sum(-1)[rows]
        if vocabulary:
            means = distributions.detach().where(distributions > _MASKED, torch.nan).nanmean(-1)[rows]
        is_likeliest = logits.argmax(-1)[rows] == tokens
        return Scores(distributions[rows, tokens], entropies[rows], is_likeliest, states, divergences, means)

    def _logits(self, network: Network, nodes: list[int]) -> Tensor:
        return network.logits(self.tree.tokens, nodes, network.attention_for(self.tree.runs))


def pack(turns: Sequence[Entry], token_budget: int, *, branching: bool = True) -> list[MicroBatch[Entry]]:
    """Where a tree is split, both parts repeat the common ancestors, so a part ends where that wastes the least.

    A turn is never cut, whatever the budget. Without `branching`, each micro-batch is one plain sequence.
    """
    inputs = {entry: entry.turn.sequence.ids()[:-1] for entry in turns}
    entries = sorted(turns, key=inputs.__getitem__)
    sequences = [inputs[entry] for entry in entries]
    shared = [0, *map(shared_length, sequences, sequences[1:])]

    def ends(start: int) -> Iterator[tuple[float, int]]:
        """Each place at which a part may end, after the share of its work that this would waste."""
        size, scored = shared[start], 0
        for index in range(start, len(entries)):
            size += len(sequences[index]) - shared[index]
            scored += len(entries[index].turn.token_ids)
            # Going on along one path needs no more activations than its longest turn, but it does need more logits.
            is_one_path = size == len(sequences[index]) and scored <= max(token_budget, AFFORDABLE_TOKENS)
            if index > start and not (is_one_path or (branching and size <= token_budget)):
                return
            wasted = shared[index + 1] + _PASS_COST if index + 1 < len(entries) else 0
            yield wasted / max(size, 1), index + 1

    parts: list[MicroBatch[Entry]] = []
    start = 0
    while start < len(entries):
        _, end = min(ends(start), key=lambda choice: (choice[0], -choice[1]))
        parts.append(MicroBatch(entries[start:end], TokenTree.of(sequences[start:end])))
        start = end
    return parts
