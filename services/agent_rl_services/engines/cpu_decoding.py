"""Faster linear layers for decoding on a CPU, where a pass has few rows and most of the time goes on them."""

from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

from agent_rl_services.models.network import Network

_FEW_ROWS = 64


def speed_up_decoding(network: Network) -> None:
    """Give the network's linear layers a forward pass with the same result. It can then no longer be trained."""
    if network.device.type != "cpu" or network.dtype != torch.float32:
        return
    for layer in network.module.modules():
        if type(layer) is nn.Linear:
            layer.forward = partial(_linear, layer)  # type: ignore[method-assign]
        elif type(layer) is lora.Linear and not layer.lora_variant and not any(layer.lora_bias.values()):
            layer.forward = partial(_adapted, layer)  # type: ignore[method-assign]


def _linear(layer: nn.Linear, inputs: Tensor) -> Tensor:
    rows = inputs.reshape(-1, layer.in_features)
    if len(rows) > _FEW_ROWS:
        return nn.functional.linear(inputs, layer.weight, layer.bias)
    # With few rows, BLAS is up to twice as fast with the weights on the left.
    outputs = (layer.weight @ rows.T).T.contiguous().view(*inputs.shape[:-1], layer.out_features)
    return outputs if layer.bias is None else outputs.add_(layer.bias)


def _adapted(layer: Any, inputs: Tensor) -> Tensor:
    """LoRA in two products, without peft's checks and copies."""
    outputs: Tensor = layer.base_layer(inputs)
    rows = inputs.reshape(-1, inputs.shape[-1])
    for name, down in layer.lora_A.items():
        update = (rows @ down.weight.T, layer.lora_B[name].weight.T)
        outputs.view(len(rows), -1).addmm_(*update, alpha=layer.scaling[name])
    return outputs
