"""Attention in blocks on a CPU, each of some queries and the keys that they may see.

A block's keys are gathered when it is its turn, in both passes, so they stay in the processor's cache and are not kept.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


class Sight(NamedTuple):
    rows: slice
    keys: Tensor
    mask: Tensor | None
    """Added to the scores. Without one, the block is causal."""


def attend_in_blocks(query: Tensor, key: Tensor, value: Tensor, blocks: Sequence[Sight], scale: float) -> Tensor:
    """Shapes are [nodes, heads, size]."""
    query = query if query.stride(-1) == 1 else query.contiguous()  # The kernels take this for granted.
    outputs: Tensor = _Attention.apply(query, key, value, blocks, scale)  # type: ignore[no-untyped-call]
    return outputs


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        query, key, value, ctx.blocks, ctx.scale = arguments
        outputs: Tensor = query.new_empty(query.shape)
        log_sums = query.new_empty(query.shape[:2], dtype=torch.float32)
        for rows, keys, mask in ctx.blocks:
            inputs = map(_heads_first, (query[rows], key.index_select(0, keys), value.index_select(0, keys)))
            found = _forward(*inputs, is_causal=mask is None, attn_mask=mask, scale=ctx.scale)
            outputs[rows], log_sums[rows] = map(_nodes_first, found)
        ctx.save_for_backward(query, key, value, outputs, log_sums)
        return outputs

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, outputs, log_sums = ctx.saved_tensors
        # The kernel gives each thread whole heads of keys, which are too few to share out. So each query gets its own.
        sharers = query.shape[1] // key.shape[1]
        key, value = (x.repeat_interleave(sharers, dim=1) for x in (key, value))
        of_query = query.new_empty(query.shape)
        of_key, of_value = (torch.zeros_like(x, dtype=torch.float32) for x in (key, value))
        for rows, keys, mask in ctx.blocks:
            seen = key.index_select(0, keys), value.index_select(0, keys)
            inputs = map(_heads_first, (slopes[0][rows], query[rows], *seen, outputs[rows], log_sums[rows]))
            found = _backward(*inputs, 0.0, mask is None, attn_mask=mask, scale=ctx.scale)
            of_query[rows], of_keys, of_values = map(_nodes_first, found)
            of_key.index_add_(0, keys, of_keys.float())
            of_value.index_add_(0, keys, of_values.float())
        return of_query, *(x.unflatten(1, (-1, sharers)).sum(2) for x in (of_key, of_value)), None, None


def _heads_first(tensor: Tensor) -> Tensor:
    return tensor.transpose(0, 1)[None]


def _nodes_first(tensor: Tensor) -> Tensor:
    return tensor[0].transpose(0, 1)
