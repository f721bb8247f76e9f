"""Compares a plan's loss, gradients and buffer updates with PyTorch's own."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stagebench.training.engines.native.derandomized import Derandomized
from stagebench.training.state import RunState
from stagebench_kernels.compiler.binding import Binding, differentiate
from stagebench_kernels.errors import Unsupported

_TOLERANCE = 1e-3  # of a tensor's norm
_FLOOR = 1e-5  # of the norm of all gradients, for those that are only rounding noise
_PROGRESS = (0.618, 0.05, 1.0)
# Rounding can, rarely, put a ReLU's input on the other side of zero. A wrong plan fails on any batch.
_ATTEMPTS = 3
_NUDGE = 0.1  # of a parameter's size


class _Outcome(NamedTuple):
    loss: float
    gradients: Sequence[Tensor | None]
    buffers: Sequence[Tensor]


def _leaving_no_trace(run: RunState, step: Callable[[], tuple[float, Sequence[Tensor | None]]]) -> _Outcome:
    before = [buffer.clone() for buffer in run.model.buffers()]
    try:
        return _Outcome(*step(), [buffer.clone() for buffer in run.model.buffers()])
    finally:
        for buffer, saved in zip(run.model.buffers(), before, strict=True):
            if not torch.equal(buffer, saved):
                buffer.data.copy_(saved)


def _by_autograd(
    run: RunState, parameters: list[Tensor], rows: np.ndarray, progress: float, draws: bool
) -> tuple[float, list[Tensor | None]]:
    batch = run.rows(rows)
    with torch.enable_grad(), Derandomized() if draws else nullcontext():
        loss = run.loss(run.model, batch, torch.tensor(progress))
    gradients = iter(torch.autograd.grad(loss, [p for p in parameters if p.requires_grad], allow_unused=True))
    return loss.item(), [next(gradients) if p.requires_grad else None for p in parameters]


def _norm(array: np.ndarray) -> float:
    return math.sqrt(np.square(array, dtype=np.float64).sum())


def _close(ours: Tensor | None, theirs: Tensor | None, floor: float) -> bool:
    if ours is None or theirs is None:
        return ours is theirs
    if torch.equal(ours, theirs):
        return True
    wanted = theirs.detach().float().numpy()
    return _norm(ours.float().numpy() - wanted) <= _TOLERANCE * _norm(wanted) + floor


def _difference(ours: _Outcome, theirs: _Outcome) -> str:
    if not math.isclose(ours.loss, theirs.loss, rel_tol=_TOLERANCE / 10, abs_tol=1e-6):
        return "loss"
    floor = _FLOOR * math.hypot(*(_norm(g.detach().numpy()) for g in theirs.gradients if g is not None))
    if not all(_close(*pair, floor) for pair in zip(ours.gradients, theirs.gradients, strict=True)):
        return "gradient"
    if not all(_close(*pair, 1e-6) for pair in zip(ours.buffers, theirs.buffers, strict=True)):
        return "buffer update"
    return ""


@contextmanager
def _nudged(parameters: list[Tensor]) -> Iterator[None]:
    generator, saved = (
        torch.Generator().manual_seed(0),
        [parameter.detach().clone() for parameter in parameters],
    )
    try:
        for parameter, before in zip(parameters, saved, strict=True):
            size = _NUDGE * (before.square().mean().sqrt() + 0.2)
            parameter.data.add_(torch.randn(before.shape, generator=generator) * size)
        yield
    finally:
        for parameter, before in zip(parameters, saved, strict=True):
            parameter.data.copy_(before)


def _agrees(run: RunState, binding: Binding, columns: list[np.ndarray], batch_size: int, draws: bool) -> bool:
    """The rows are not a real batch's, whose values could still lie in the memory of the stand-ins."""
    generator = np.random.default_rng(0)
    for progress in _PROGRESS if run.loss.takes_progress else _PROGRESS[:1]:
        for _ in range(_ATTEMPTS):
            rows = generator.integers(run.order.rows, size=batch_size, dtype=np.int64)
            theirs = _leaving_no_trace(
                run, partial(_by_autograd, run, binding.parameters, rows, progress, draws)
            )
            ours = _leaving_no_trace(run, partial(differentiate, binding, columns, rows, progress, 0, 0))
            if not math.isfinite(theirs.loss) and not math.isfinite(ours.loss):
                return False
            if not (difference := _difference(ours, theirs)):
                break
        else:
            raise Unsupported(f"the recorded step's {difference} differs from PyTorch's")
    return True


def check(run: RunState, binding: Binding, columns: list[np.ndarray], batch_size: int, draws: bool) -> bool:
    """Raises Unsupported if they differ. Returns False if the run has diverged, so that nothing was learned.

    It compares away from the recorded weights, where neither a gate at zero nor a value that was wrongly
    taken for a constant can hide. With `draws`, the binding is that of a derandomised recording.
    """
    agrees = partial(_agrees, run, binding, columns, batch_size, draws)
    # A nudge may take a weight out of its domain.
    with (
        _nudged([p for p in binding.parameters if p.requires_grad]),
        suppress(RuntimeError, ValueError, IndexError),
    ):
        if agrees():
            return True
    return agrees()
