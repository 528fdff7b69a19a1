"""Float32 matrix products on a CPU, by whichever library and order suits the processor and the shapes."""

import platform
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

_SMALLEST_WEIGHT = 2**16
"""Below this many entries, the plain product is the fastest."""
_FEW_ROWS = range(5, 129)


def _is_amd() -> bool:
    with suppress(OSError):
        return "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
    return "AuthenticAMD" in platform.processor()


_PREFERS_ONEDNN = (
    _is_amd() and torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()
)
"""MKL keeps its AVX-512 kernels for Intel's processors. With AVX2 alone it is the faster of the two."""


def product(rows: Tensor, weight: Tensor) -> Tensor:
    """`rows @ weight.T`."""
    if weight.numel() < _SMALLEST_WEIGHT or not len(rows):
        return rows @ weight.T
    if len(rows) in _FEW_ROWS and weight.is_contiguous():
        # The second factor is first copied into blocks. Here that would be most of the work, so the rows go second.
        return _multiplied(weight, rows).T.contiguous()
    return _multiplied(rows, weight)


def add_product(total: Tensor, rows: Tensor, weight: Tensor) -> Tensor:
    """In place. BLAS adds while it multiplies."""
    if _PREFERS_ONEDNN or len(rows) in _FEW_ROWS:
        return total.add_(product(rows, weight))
    return total.addmm_(rows, weight.T)


def _multiplied(first: Tensor, second: Tensor) -> Tensor:
    if not _PREFERS_ONEDNN:
        return first @ second.T
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise(first, second, None, "none", [], "")
    return outputs
