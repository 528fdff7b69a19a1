"""Faster float32 linear layers on a CPU, for frozen weights and for LoRA.

BLAS lays a weight out afresh for every product, which is most of the work when there are few rows. oneDNN takes one
that was laid out beforehand.
"""

from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

_SMALLEST_WEIGHT = 2**16
"""Below this many entries, calling oneDNN costs more than it saves."""
_MOST_PACKED_BYTES = 2 * 2**30
"""A laid-out weight is a second copy, so a larger model does without."""
_USUAL_ROWS = 32

_packed = WeakIdKeyDictionary()
"""For each weight, its version and its copy. Networks that share a weight share the copy."""


def speed_up_linear_layers(module: nn.Module) -> set[nn.Module]:
    """Their results and gradients stay the same. Layers of another kind, dtype or device are left alone.

    Returns those that were changed. Each now also takes a `gate`, by whose SiLU it first multiplies its inputs.
    """
    packs, changed = sum(weight.nbytes for weight in module.parameters()) <= _MOST_PACKED_BYTES, set()
    for layer in module.modules():
        if _is_frozen_linear(layer):
            layer.forward = partial(_frozen, layer, packs)
        elif type(layer) is lora.Linear and _is_frozen_linear(layer.base_layer) and _is_plain_lora(layer):
            layer.forward = partial(_adapted, layer, packs)  # type: ignore[method-assign]
        else:
            continue
        changed.add(layer)
    return changed


def is_frozen_on_cpu(layer: nn.Module) -> bool:
    """In float32, and not sharded."""
    return all(
        type(weight) is nn.Parameter and weight.is_cpu and weight.dtype == torch.float32 and not weight.requires_grad
        for weight in layer.parameters()
    )


def _is_frozen_linear(layer: nn.Module) -> bool:
    return type(layer) is nn.Linear and is_frozen_on_cpu(layer)


def _is_plain_lora(layer: Any) -> bool:
    return len(layer.lora_A) == 1 and not layer.lora_variant and not any(layer.lora_bias.values())


def _frozen(layer: Any, packs: bool, inputs: Tensor, gate: Tensor | None = None) -> Tensor:
    return _run(inputs, gate, layer, packs, None, None, 0.0)


def _adapted(layer: Any, packs: bool, inputs: Tensor, gate: Tensor | None = None) -> Tensor:
    if layer.disable_adapters:
        return _frozen(layer.base_layer, packs, inputs, gate)
    ((name, down),) = layer.lora_A.items()
    return _run(inputs, gate, layer.base_layer, packs, down.weight, layer.lora_B[name].weight, layer.scaling[name])


def _run(inputs: Tensor, gate: Tensor | None, base: nn.Linear, *others: Any) -> Tensor:
    rows = inputs.reshape(-1, base.in_features)
    arguments: tuple[Any, ...] = (rows, None if gate is None else gate.reshape(rows.shape), base, *others)
    outputs: Tensor = _Linear.apply(*arguments) if torch.is_grad_enabled() else _forward(*arguments)[0]  # type: ignore[no-untyped-call]
    return outputs.view(*inputs.shape[:-1], base.out_features)


def _forward(
    rows: Tensor,
    gate: Tensor | None,
    base: nn.Linear,
    packs: bool,
    down: Tensor | None,
    up: Tensor | None,
    scale: float,
) -> tuple[Tensor, Tensor | None]:
    if gate is not None:
        rows = nn.functional.silu(gate).mul_(rows)
    outputs = _product(rows, base.weight, base.bias, packs)
    if down is None or up is None:
        return outputs, None
    narrow = rows @ down.T
    return outputs.addmm_(narrow, up.T, alpha=scale), narrow


class _Linear(torch.autograd.Function):
    """Adds the adapter's part in place, both ways, where autograd would make and sum tensors of the full width.

    Gated rows are computed again for the backward pass, which halves what an MLP keeps.
    """

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        rows, gate, base, _, down, up, ctx.scale = arguments
        outputs, narrow = _forward(*arguments)
        ctx.save_for_backward(base.weight, down, up, narrow, None if narrow is None and gate is None else rows, gate)
        return outputs

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor) -> tuple[Tensor | None, ...]:
        (weight, down, up, narrow, rows, gate), slope = ctx.saved_tensors, slopes[0].contiguous()
        opening = None if gate is None else nn.functional.silu(gate)
        of_rows = _product(slope, weight.T, None, packs=False) if any(ctx.needs_input_grad[:2]) else None
        of_gate = of_down = of_up = None
        if narrow is not None:
            of_narrow = (slope @ up).mul_(ctx.scale)
            of_down = of_narrow.T @ (rows if opening is None else opening * rows)
            of_up = (narrow.T @ slope).mul_(ctx.scale).T
            if of_rows is not None:
                of_rows.addmm_(of_narrow, down)
        if opening is not None and of_rows is not None:
            opening.mul_(of_rows)
            of_rows, of_gate = opening, torch.ops.aten.silu_backward(of_rows.mul_(rows), gate)
        return of_rows, of_gate, None, None, of_down, of_up, None


def _product(rows: Tensor, weight: Tensor, bias: Tensor | None, packs: bool) -> Tensor:
    if weight.numel() < _SMALLEST_WEIGHT or not len(rows) or not torch.backends.mkldnn.is_available():
        return nn.functional.linear(rows, weight, bias)
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise(
        rows, _laid_out(weight) if packs else weight, bias, "none", [], ""
    )
    return outputs


def _laid_out(weight: Tensor) -> Tensor:
    version, copy = _packed.get(weight, (None, weight))
    if version != weight._version:
        with torch.inference_mode(False), torch.no_grad():
            copy = torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS)
        _packed[weight] = weight._version, copy
    laid_out: Tensor = copy
    return laid_out
