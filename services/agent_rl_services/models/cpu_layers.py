"""Faster and smaller float32 layers on a CPU. Between its products, a transformer mostly waits for memory."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation

from agent_rl_services.models.cpu_linear import is_frozen_on_cpu, speed_up_linear_layers

_FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3")
"""Others have layers of the same names that compute something else."""
_MLP_ROWS = 1024
"""So few stay in the processor's cache from one operation to the next."""


def speed_up_layers(module: nn.Module) -> None:
    """Results and gradients stay the same, up to rounding."""
    takes_gate = speed_up_linear_layers(module)
    for layer in module.modules():
        if _is(layer, "RMSNorm") and is_frozen_on_cpu(layer):
            layer.forward = partial(_normalised, layer)
        elif _is(layer, "MLP") and isinstance(layer.act_fn, SiLUActivation) and layer.down_proj in takes_gate:
            layer.forward = partial(_gated_mlp, layer)


def _is(layer: nn.Module, kind: str) -> bool:
    return type(layer).__name__ in [family + kind for family in _FAMILIES]


def _gated_mlp(layer: Any, states: Tensor) -> Tensor:
    pieces = states.chunk(math.ceil(states.shape[-2] / _MLP_ROWS), dim=-2)
    return torch.cat([layer.down_proj(layer.up_proj(rows), gate=layer.gate_proj(rows)) for rows in pieces], dim=-2)


def _normalised(layer: Any, states: Tensor) -> Tensor:
    normalised: Tensor = _RmsNorm.apply(states, layer.weight, layer.variance_epsilon)  # type: ignore[no-untyped-call]
    return normalised


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        states, weight, epsilon = arguments
        scale = states.square().mean(-1, keepdim=True).add_(epsilon).rsqrt_()  # Rounded as the stock layer rounds it.
        ctx.save_for_backward(states, weight, scale)
        normalised: Tensor = (states * scale).mul_(weight)
        return normalised

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor) -> tuple[Tensor, None, None]:
        """Layer norm's fused kernel about a mean of 0, and then its term for the mean taken back."""
        (states, weight, scale), slope = ctx.saved_tensors, slopes[0].contiguous()
        of_states, *_ = torch.ops.aten.native_layer_norm_backward(
            slope, states, weight.shape, torch.zeros_like(scale), scale, weight, None, [True, False, False]
        )
        return of_states.add_((slope @ weight)[..., None] * scale, alpha=1 / len(weight)), None, None
