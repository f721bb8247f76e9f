"""A plan together with one run's tensors, and those tensors as the arrays that C++ takes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import _native
from ...attention.pattern import table
from ..ir.graph import is_wide
from ..trace.checks import Checked
from ..trace.recording import Recording
from .plan import Plan


@dataclass(frozen=True)
class Binding:
    plan: Plan
    residents: list[Tensor]  # the parameters first
    updated: list[Tensor]  # the buffers that a step writes to
    patterns: list[np.ndarray]
    checked: Checked | None = None
    outputs: Sequence[Tensor] = ()  # as Recording.outputs

    @classmethod
    def of(cls, plan: Plan, recording: Recording) -> "Binding":
        tensors = recording.tensors
        updated = [tensor for tensor, each in zip(tensors, plan.graph.residents, strict=True) if each.update]
        patterns = list(map(table, recording.patterns))
        residents = [tensors[n] for n in plan.residents]
        return cls(plan, residents, updated, patterns, recording.checked, recording.outputs)

    @property
    def parameters(self) -> list[Tensor]:
        return self.residents[: len(self.plan.has_gradient)]


@dataclass(frozen=True)
class Compiled:
    """What `admit` leaves on a run."""

    bindings: dict[int, Binding]  # by batch size, the full one first
    columns: list[np.ndarray]
    sources: list[tuple[Tensor, Tensor]]
    draws: bool  # whether the step draws random numbers
    measures: bool  # as Recording.measures


def _stored_type(dtype: torch.dtype) -> torch.dtype:
    return torch.int64 if is_wide(dtype) else torch.float32


def as_floats(tensor: Tensor) -> np.ndarray:
    """As the arena holds it: an int64 is the bits of two floats. Shares the tensor's memory where it can."""
    # Each PyTorch operator gives the GIL away, and a thread of the pool may wait long to get it back.
    dtype = _stored_type(tensor.dtype)
    array = np.ascontiguousarray((tensor if tensor.dtype == dtype else tensor.to(dtype)).numpy(force=True))
    return array if dtype == torch.float32 else array.reshape(-1).view(np.float32)


def as_column(tensor: Tensor) -> np.ndarray:
    array = as_floats(tensor)
    return array.reshape(len(tensor), array.size // len(tensor))


@contextmanager
def lent(bindings: Sequence[Binding], written: Sequence[Tensor]) -> Iterator[list[tuple[Any, ...]]]:
    """The bindings as C++ takes them. Where it got a copy of a tensor that it writes, that is copied back."""
    tensors = {id(tensor): tensor for binding in bindings for tensor in binding.residents}
    arrays = {key: as_floats(tensor) for key, tensor in tensors.items()}
    try:
        yield [(b.plan.native, [arrays[id(tensor)] for tensor in b.residents], b.patterns) for b in bindings]
    finally:
        torch.autograd.graph.increment_version(written)  # by which a cache knows that a weight has changed
        for tensor in written:
            if tensor.dtype != _stored_type(tensor.dtype) or not tensor.is_contiguous():
                stored = torch.from_numpy(arrays[id(tensor)]).view(_stored_type(tensor.dtype))
                tensor.data.copy_(stored.reshape(tensor.shape))


def differentiate(
    binding: Binding,
    columns: list[np.ndarray],
    rows: np.ndarray,
    progress: float,
    key: int,
    step: int,
    threads: int = 1,
) -> tuple[float, list[Tensor | None]]:
    """The loss on those rows and each parameter's gradient. Updates the buffers."""
    wanted = zip(binding.parameters, binding.plan.has_gradient, strict=True)
    gradients = [np.empty(tuple(parameter.shape) if used else 0, np.float32) for parameter, used in wanted]
    batch = columns, rows, np.array([len(rows)], np.int64), np.array([progress], np.float32), key, step
    with lent([binding], binding.updated) as (plan,):
        loss = _native.differentiate(plan, batch, gradients, threads)
    found = zip(gradients, binding.plan.has_gradient, strict=True)
    return loss, [torch.from_numpy(gradient) if used else None for gradient, used in found]


def evaluate(
    binding: Binding,
    columns: list[np.ndarray],
    rows: np.ndarray,
    progress: float = 0.0,
    key: int = 0,
    threads: int = 1,
) -> Tensor:
    """What a plan without gradients gives on each whole batch of those rows, stacked. Updates the buffers."""
    graph = binding.plan.graph
    count, dtype = len(rows) // graph.batch_size, graph.buffers[graph.loss.buffer].dtype
    results = torch.empty((count, *graph.loss.shape), dtype=_stored_type(dtype))
    batches = columns, rows, np.full(count, graph.batch_size), np.full(count, progress, np.float32), key, 0
    with lent([binding], binding.updated) as (plan,):
        _native.evaluate(plan, batches, as_floats(results), threads)
    return results if results.dtype == dtype else results.to(dtype)
