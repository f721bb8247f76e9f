"""A plan together with one run's tensors, and those tensors as the arrays that C++ takes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import _native
from ..attention.pattern import table
from .planning.plan import Plan
from .recording import Recording

_EXACT_INTEGERS = 2**24


@dataclass(frozen=True)
class Binding:
    plan: Plan
    residents: list[Tensor]  # the parameters first
    updated: list[Tensor]  # the buffers that a step writes to
    patterns: list[np.ndarray]

    @classmethod
    def of(cls, plan: Plan, recording: Recording) -> "Binding":
        tensors = recording.graph.residents
        updated = [tensors[buffer] for buffer in recording.updates]
        patterns = [table(pattern) for pattern in recording.graph.patterns]
        return cls(plan, [tensors[buffer] for buffer in plan.residents], updated, patterns)

    @property
    def parameters(self) -> list[Tensor]:
        return self.residents[: len(self.plan.has_gradient)]


@dataclass(frozen=True)
class Compiled:
    """What `admit` leaves on a run."""

    bindings: dict[int, Binding]  # by batch size, the full one first
    columns: list[np.ndarray]
    sources: list[tuple[Tensor, Tensor]]
    trainable: list[bool]


def require_exact(tensor: Tensor) -> None:
    wide_integers = not tensor.is_floating_point() and tensor.element_size() > 2
    if wide_integers and not -_EXACT_INTEGERS < int(tensor.min()) <= int(tensor.max()) < _EXACT_INTEGERS:
        raise NotImplementedError("an integer of 2^24 or more")


def as_floats(tensor: Tensor) -> np.ndarray:
    """Shares the tensor's memory if it is contiguous float32."""
    # Each PyTorch operator gives the GIL away, and a thread of the pool may wait long to get it back.
    return np.ascontiguousarray(
        (tensor if tensor.dtype == torch.float32 else tensor.float()).numpy(force=True)
    )


def as_column(tensor: Tensor) -> np.ndarray:
    require_exact(tensor)
    return as_floats(tensor).reshape(len(tensor), -1)


@contextmanager
def lent(bindings: Sequence[Binding], written: Sequence[Tensor]) -> Iterator[list[tuple[Any, ...]]]:
    """The bindings as C++ takes them. Where it got a copy of a tensor that it writes, that is copied back."""
    tensors = {id(tensor): tensor for binding in bindings for tensor in binding.residents}
    arrays = {key: as_floats(tensor) for key, tensor in tensors.items()}
    try:
        yield [(b.plan.native, [arrays[id(tensor)] for tensor in b.residents], b.patterns) for b in bindings]
    finally:
        for tensor in written:
            if tensor.dtype != torch.float32 or not tensor.is_contiguous():
                tensor.data.copy_(torch.from_numpy(arrays[id(tensor)]).reshape(tensor.shape))


def differentiate(
    binding: Binding, columns: list[np.ndarray], rows: np.ndarray, progress: float, key: int, step: int
) -> tuple[float, list[Tensor | None]]:
    """The loss on those rows and each parameter's gradient. Updates the buffers."""
    wanted = zip(binding.parameters, binding.plan.has_gradient, strict=True)
    gradients = [np.empty(tuple(parameter.shape) if used else 0, np.float32) for parameter, used in wanted]
    batch = columns, rows, np.array([len(rows)], np.int64), np.array([progress], np.float32), key, step
    with lent([binding], binding.updated) as (plan,):
        loss = _native.differentiate(plan, batch, gradients)
    return loss, [torch.from_numpy(gradient) if gradient.size else None for gradient in gradients]
