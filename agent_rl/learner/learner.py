"""Computes gradients on prefix trees and applies them."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from agent_rl.learner.micro_batches import MicroBatch, pack
from agent_rl.learner.objective import TrainingTurn
from agent_rl.methods.losses import Tokens, kl_k3
from agent_rl.recipes.schema import LearnSettings
from agent_rl_proto.errors import RunStopped, UserError
from agent_rl_services.models.network import Network


class Learner:
    """An update is `begin`, `accumulate` for each micro-batch, then `apply`. Only the last changes anything."""

    def __init__(self, network: Network, settings: LearnSettings, temperature: float) -> None:
        self.network = network
        self._settings = settings
        self._temperature = temperature
        self._reference = network.replica() if settings.kl_weight else None
        self._weights = network.trained_weights()
        self._optimizer = torch.optim.AdamW(self._weights.values(), settings.learning_rate, weight_decay=0, fused=True)
        self._sums: defaultdict[str, float] = defaultdict(float)
        if settings.gradient_checkpointing:
            network.enable_gradient_checkpointing()

    def begin(self, batch: Sequence[TrainingTurn]) -> list[MicroBatch]:
        """Start an update. Turns whose loss is 0 in every term are left out here, and stay in the denominators."""
        self._optimizer.zero_grad()
        self._sums.clear()
        regularises = self._settings.kl_weight or self._settings.entropy_weight
        turns = [entry for entry in batch if entry.advantage or regularises or not entry.loss.scales_with_advantage]
        return pack(turns, self._settings.micro_batch_tokens, branching=self.network.tree_attention is not None)

    def accumulate(self, micro: MicroBatch) -> None:
        try:
            self._backpropagate(micro)
        except torch.OutOfMemoryError:
            raise RunStopped(
                f"The learner ran out of memory on {len(micro.tree.tokens)} tokens. "
                "Lower learn.micro_batch_tokens, or set learn.gradient_checkpointing."
            ) from None

    def _backpropagate(self, micro: MicroBatch) -> None:
        def for_each_token(values: Sequence[float]) -> Tensor:
            lengths = torch.tensor([len(entry.turn.token_ids) for entry in micro.turns])
            return torch.tensor(values).repeat_interleave(lengths).to(self.network.device)

        settings = self._settings
        logprobs, entropies = micro.score(self.network, self._temperature, entropy_gradient=settings.entropy_weight > 0)
        advantages = for_each_token([entry.advantage for entry in micro.turns])
        sampled = for_each_token([entry.turn.logprobs is not None for entry in micro.turns])
        behaviour = logprobs.detach().clone()
        behaviour[sampled] = behaviour.new_tensor([p for entry in micro.turns for p in entry.turn.logprobs or ()])

        losses = torch.zeros_like(logprobs)
        for name, loss in {entry.loss.name: entry.loss for entry in micro.turns}.items():
            own = for_each_token([entry.loss.name == name for entry in micro.turns])
            values = loss(Tokens(logprobs[own], behaviour[own], advantages[own]))
            if not isinstance(values, Tensor) or values.shape != logprobs[own].shape or not values.requires_grad:
                raise UserError(f"learn.loss: {name} must return one loss a token, computed from tokens.logprobs.")
            losses[own] = values.to(losses.dtype)
        penalties = -settings.entropy_weight * entropies
        if self._reference is not None:
            with torch.no_grad():
                reference_logprobs, _ = micro.score(self._reference, self._temperature)
            divergences = kl_k3(logprobs, reference_logprobs)
            penalties = penalties + settings.kl_weight * divergences
            self._add(kl=divergences[sampled].sum())
        total = (for_each_token([entry.token_weight for entry in micro.turns]) * (losses + penalties * sampled)).sum()
        total.backward()

        gap = (logprobs - behaviour).abs()
        self._add(loss=total, sampled_tokens=sampled.sum(), entropy=entropies[sampled].sum(), logprob_gap=gap.sum())
        self._add(trained_tokens=len(logprobs), forward_tokens=len(micro.tree.tokens))

    def apply(self, learning_rate: float) -> tuple[bool, dict[str, float]]:
        """Take the step, unless there is nothing to learn or the gradient is not finite. Says whether it did."""
        if not self._sums:
            return False, {"trained_tokens": 0, "forward_tokens": 0}
        metrics: dict[str, float] = {name: round(self._sums[name]) for name in ("trained_tokens", "forward_tokens")}
        norm = torch.nn.utils.clip_grad_norm_(self._weights.values(), self._settings.max_grad_norm)
        if not norm.isfinite():
            return False, {**metrics, "nonfinite_gradient": 1}
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate
        self._optimizer.step()
        self._optimizer.zero_grad()
        metrics |= {"loss": self._sums["loss"], "grad_norm": float(norm)}
        if count := self._sums["sampled_tokens"]:
            metrics |= {
                name: self._sums[name] / count for name in ("entropy", "logprob_gap", "kl") if name in self._sums
            }
        return True, metrics

    def tensors(self) -> dict[str, Tensor]:
        """The trained weights and the optimiser's state, by name."""
        tensors = {f"weights/{name}": weight.detach() for name, weight in self._weights.items()}
        for name, weight in self._weights.items():
            tensors |= {f"{key}/{name}": value for key, value in self._optimizer.state.get(weight, {}).items()}
        return tensors

    def restore(self, tensors: dict[str, Tensor]) -> None:
        by_weight: dict[str, dict[str, Tensor]] = {name: {} for name in self._weights}
        for key, tensor in tensors.items():
            kind, _, name = key.partition("/")
            by_weight.setdefault(name, {})[kind] = tensor
        shapes = {name: parts["weights"].shape for name, parts in by_weight.items() if "weights" in parts}
        if shapes != {name: weight.shape for name, weight in self._weights.items()}:
            raise UserError("The checkpoint's weights do not fit the model: has model.name changed on disk?")
        self.network.load_weights({name: parts.pop("weights") for name, parts in by_weight.items()})
        state = {index: by_weight[name] for index, name in enumerate(self._weights) if by_weight[name]}
        self._optimizer.load_state_dict({**self._optimizer.state_dict(), "state": state})

    def _add(self, **amounts: Tensor | int) -> None:
        for name, amount in amounts.items():
            self._sums[name] += amount.item() if isinstance(amount, Tensor) else amount
