"""Tree attention by `attention.c`."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from agent_rl_services.models.kernels.building import library
from agent_rl_services.models.tree import Run

_LARGEST_HEAD = 256
"""A thread keeps its scratch space on its stack."""
_SHORT_RUN, _MUCH_SHARED = 4, 2
"""Each run reads its whole path. Short ones that share most of it, as in decoding a group, are faster in one block."""
_NO_WINDOW = 2**31 - 1


class _Problem(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("runs", "paths", "query", "key", "value", "output", "log_sums")),
        *((name, ctypes.c_void_p) for name in ("of_output", "of_query", "of_key", "of_value")),
        *((name, ctypes.c_int64) for name in ("run_count", "nodes", "heads", "key_heads", "size", "window", "threads")),
        ("scale", ctypes.c_float),
    )


class KernelAttention:
    """The runs of one pass, as the kernel reads them. Shapes are [nodes, heads, size]."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self._runs = torch.tensor([(run.length, len(run.path)) for run in runs])
        self._paths = torch.from_numpy(np.concatenate([run.path for run in runs], dtype=np.int64))
        self._rows, self._nodes = sum(run.length for run in runs), int(self._paths.max()) + 1
        are_short = self._rows < _SHORT_RUN * len(runs)
        self._pays = not are_short or len(self._paths) <= _MUCH_SHARED * int(self._paths.bincount().count_nonzero())

    def suits(self, query: Tensor, key: Tensor, value: Tensor) -> bool:
        return (
            all(x.is_cpu and x.dtype == torch.float32 for x in (query, key, value))
            and query.shape[-1] <= _LARGEST_HEAD
            and self._pays
            and library("attention") is not None
        )

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        (rows, heads, size), (nodes, key_heads, _) = query.shape, key.shape
        if rows != self._rows or nodes < self._nodes or heads % key_heads or value.shape != (nodes, key_heads, size):
            raise ValueError("the queries, keys and values do not fit the tree")  # The kernel checks nothing.
        sizes = {"run_count": len(self._runs), "nodes": nodes, "heads": heads, "key_heads": key_heads, "size": size}
        call = functools.partial(
            _call,
            runs=self._runs,
            paths=self._paths,
            scale=scale,
            window=min(window or _NO_WINDOW, _NO_WINDOW),
            **sizes,
        )
        outputs: Tensor = _Attention.apply(call, *(x.contiguous() for x in (query, key, value)))  # type: ignore[no-untyped-call]
        return outputs


def _call(name: str, /, **fields: Tensor | float) -> None:
    values = {field: x.data_ptr() if isinstance(x, Tensor) else x for field, x in fields.items()}
    getattr(library("attention"), name)(ctypes.byref(_Problem(**values)))


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        ctx.call, query, key, value = arguments
        output, log_sums = torch.empty_like(query), query.new_empty(query.shape[:2])
        threads = torch.get_num_threads()
        ctx.call("forward", query=query, key=key, value=value, output=output, log_sums=log_sums, threads=threads)
        ctx.save_for_backward(query, key, value, output, log_sums)
        return output

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, log_sums = ctx.saved_tensors
        threads, of_query = torch.get_num_threads(), torch.empty_like(query)
        of_key, of_value = key.new_zeros(2, threads, *key.shape)
        saved = {"query": query, "key": key, "value": value, "output": output, "log_sums": log_sums}
        found = {"of_query": of_query, "of_key": of_key, "of_value": of_value}
        ctx.call("backward", **saved, **found, of_output=slopes[0].contiguous(), threads=threads)
        return None, of_query, of_key.sum(0), of_value.sum(0)
