"""Which kernel runs a call."""

from importlib.util import find_spec
from types import ModuleType

import torch
from torch import Tensor

from . import cpu, dense
from .call import Call

HAS_TRITON = find_spec("triton") is not None


def has_kernel(q: Tensor) -> bool:
    """Other devices and types run on the reference."""
    return q.is_cpu or (q.is_cuda and HAS_TRITON and q.dtype != torch.float64)


def choose_backend(call: Call) -> ModuleType:
    """It depends on shapes alone, so that the backward pass and torch.compile come to the same choice."""
    if call.pattern.pair_count >= call.q.shape[2] * handover_keys(call.v.shape[2]) and dense.accepts(call):
        return dense
    return sparse_backend(call.q)


def handover_keys(keys: int) -> int:
    """The keys per query from which the dense kernel is chosen, as `stagebench profile attention` suggests.

    The constant stands for that kernel's cost per query. The batch has no say, so it cannot change a result.
    """
    return 3 * keys // 10 + 24


def sparse_backend(q: Tensor) -> ModuleType:
    if q.is_cuda:
        from . import triton_backend

        return triton_backend
    return cpu
