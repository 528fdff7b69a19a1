"""Computes once the tokens that several micro-batches begin with.

A stem's keys, values and logits are handed on as leaves, on which the gradients of its micro-batches add up. Its own
backward pass follows the last of theirs. So a tree takes the memory of one micro-batch, and its ancestors are not
repeated.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor, nn

from agent_rl_services.models.network import Network
from agent_rl_services.models.tree import Run, TokenTree
from agent_rl_services.models.tree_attention import RunAttention


@dataclass
class _Pass:
    """What one network has computed for a stem."""

    results: list[Tensor] = field(default_factory=list)
    leaves: list[Tensor] = field(default_factory=list)
    """One for each result. The logits come last."""
    layers: dict[nn.Module, list[Tensor]] = field(default_factory=dict)
    """The leaves of each layer's keys and values."""

    def hand_on(self, *results: Tensor) -> list[Tensor]:
        self.results += results
        self.leaves += [result.detach().requires_grad_(result.requires_grad) for result in results]
        return self.leaves[-len(results) :]


@dataclass(eq=False)
class Stem:
    """The nodes from `start` on of a path from the root. They have the same numbers in each of its users' trees."""

    path: list[int]
    start: int
    scored: list[int]
    """The nodes whose logits any user needs."""
    _passes: dict[int, _Pass] = field(default_factory=dict)

    def computed(self, network: Network, earlier: Sequence[_Pass]) -> _Pass:
        if id(network) not in self._passes:
            own = _Pass()
            run = Run(np.arange(len(self.path)), len(self.path) - self.start, self.path)
            rows = [node - self.start for node in self.scored]
            own.hand_on(network.logits(self.path[self.start :], rows, _attention(network, [run], earlier, own)))
            self._passes[id(network)] = own
        return self._passes[id(network)]

    def backward(self) -> None:
        """Call this after the backward pass of its last user, and of any stem that continues it."""
        pairs = [pair for own in self._passes.values() for pair in zip(own.results, own.leaves, strict=True)]
        slopes = {result: leaf.grad for result, leaf in pairs if leaf.grad is not None}
        self._passes.clear()
        torch.autograd.backward(list(slopes), list(slopes.values()))


def logits_beyond(stems: Sequence[Stem], network: Network, tree: TokenTree, nodes: Sequence[int]) -> Tensor:
    """Of a tree that begins with the stems, end to end, and goes on after them. The nodes are in order."""
    passes: list[_Pass] = []
    for stem in stems:
        passes.append(stem.computed(network, tuple(passes)))
    held, (first, *others) = len(stems[-1].path), tree.runs
    attention = _attention(network, [replace(first, length=first.length - held), *others], passes)
    own = network.logits(tree.tokens[held:], [node - held for node in nodes if node >= held], attention)
    wanted = (torch.from_numpy(np.isin(stem.scored, nodes)) for stem in stems)
    return torch.cat([*(done.leaves[-1][rows] for done, rows in zip(passes, wanted, strict=True)), own])


def _attention(network: Network, runs: list[Run], earlier: Sequence[_Pass], own: _Pass | None = None) -> RunAttention:
    def joined(layer: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if own is not None and layer not in own.layers:  # A layer that is recomputed comes here twice.
            own.layers[layer] = own.hand_on(key, value)
        keys, values = zip(*(done.layers[layer] for done in earlier), (key, value), strict=True)
        return (torch.cat(keys), torch.cat(values)) if earlier else (key, value)

    return RunAttention(runs, network.device, joined)
