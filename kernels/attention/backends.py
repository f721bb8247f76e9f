"""Which kernel runs a call."""

from importlib.util import find_spec
from types import ModuleType

import torch
from torch import Tensor

from . import cpu, dense

# Measured by `python -m stagebench.profile attention`.
HANDOVER_DENSITY = 0.3

HAS_TRITON = find_spec("triton") is not None


def has_kernel(q: Tensor) -> bool:
    """Other devices and types run on the reference."""
    return q.is_cpu or (q.is_cuda and HAS_TRITON and q.dtype != torch.float64)


def choose_backend(q: Tensor, v: Tensor, bias: Tensor | None, pairs: int) -> ModuleType:
    """It depends on shapes alone, so that the backward pass and torch.compile come to the same choice."""
    if pairs >= HANDOVER_DENSITY * q.shape[2] * v.shape[2] and dense.accepts(q, v, bias):
        return dense
    return sparse_backend(q)


def sparse_backend(q: Tensor) -> ModuleType:
    if q.is_cuda:
        from . import gpu

        return gpu
    return cpu
