"""Admits a run to the vmap engine, and serves the requests of runs that can share a stack."""

import warnings
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..fingerprint import constants
from ..guard import Snapshot, undone
from ..mistakes import reported
from ..source import definition_line, failing_line
from ..state import BuiltinOptimizer, RunState, Unsupported
from .optimizer import make_step, stack_tensors, unflatten
from .stack import Stack, trained_parameters

_MOST_REMEMBERED = 1024
_STEPS_BETWEEN_DIVERGENCE_CHECKS = 32  # each check makes a GPU wait for the host


@dataclass(frozen=True, eq=False)
class Kind:
    """Stands for one step. Runs that have the same object can be stacked, unless it holds a refusal."""

    refusal: Unsupported | None


@dataclass(frozen=True)
class _Compiled:
    kind: Kind
    snapshot: Snapshot


def admit(state: RunState, snapshot: Snapshot, outline: Hashable, kinds: dict[Hashable, Kind]) -> None:
    """Raises Unsupported unless vmap gives this step's loss and gradients. `kinds` remembers the answers."""
    key = (outline, constants(snapshot), tuple(trained_parameters(state)))
    kind = kinds.get(key)
    if kind is None:
        if len(kinds) >= _MOST_REMEMBERED:
            kinds.clear()
        refusals = (_try_stacking(state, step, snapshot) for step in state.order.one_of_each_size(state.step))
        kind = kinds[key] = Kind(next(filter(None, refusals), None))
    if kind.refusal is not None:
        raise Unsupported(*kind.refusal.args)
    state.compiled = _Compiled(kind, snapshot)


def _try_stacking(state: RunState, step: int, snapshot: Snapshot) -> Unsupported | None:
    where, device = definition_line(state.loss.function), state.data[0].device
    parameters = list(trained_parameters(state).values())
    if {parameter.dtype for parameter in parameters} not in ({torch.float32}, {torch.float64}):
        return Unsupported("the parameters are not all float32 or all float64", where)
    with undone(snapshot, device), _without_loop_warnings():
        stack: Any = None
        try:
            stack = Stack([state], [snapshot], checking=True)
            losses, stacked = stack.losses_and_gradients(step - state.step)
        except Unsupported as refusal:
            return Unsupported(refusal.reason, refusal.where or where)
        except Exception as error:  # the plain step has worked, so it is vmap that cannot
            call = f"`{stack.mode.latest}`" if stack and stack.mode.latest else "the step"
            call = "a custom autograd Function" if "autograd.Function" in str(error) else call
            return Unsupported(f"{call} cannot be batched", failing_line(error) or where)
    if stack.draws.used:  # other draws give other gradients
        return None
    with undone(snapshot, device):
        loss = state.compute_loss(state.batch(step))
        wanted = [parameter for parameter in parameters if parameter.requires_grad]
        plain = torch.autograd.grad(loss, wanted, allow_unused=True)
    found = [gradient for gradient, each in zip(stacked, parameters, strict=True) if each.requires_grad]
    if not (_agree([losses], [loss.detach()]) and _agree(found, plain)):
        return Unsupported("its stacked loss or gradients differ from the plain ones", where)
    return None


def _agree(found: Sequence[Tensor | None], expected: Sequence[Tensor | None]) -> bool:
    if [each is None for each in found] != [each is None for each in expected]:
        return False
    pairs = [
        (a.flatten(), b.to_dense().flatten())
        for a, b in zip(found, expected, strict=True)
        if a is not None and b is not None
    ]
    # A gradient that is zero but for rounding is measured against the others.
    floor = 1e-5 * max(float(b.norm()) for _, b in pairs) + 1e-7
    return not any((a - b).norm() > 1e-2 * b.norm() + floor for a, b in pairs)


@dataclass(frozen=True, eq=False)
class Request:
    state: RunState
    work: np.ndarray | int  # lr factors for whole steps, or the number of a call for one backward pass

    def stack_key(self) -> Hashable:
        state, order, optimizer = self.state, self.state.order, self.state.optimizer
        batches = (order.rows, order.batch_size, state.step % order.steps_per_epoch)
        if isinstance(self.work, int):
            return state.compiled.kind, batches, self.work
        assert isinstance(optimizer, BuiltinOptimizer)
        settings = (optimizer.rule, optimizer.betas, optimizer.eps, optimizer.momentum)
        return state.compiled.kind, batches, len(self.work), settings


def serve(requests: Sequence[Request]) -> list[Any]:
    """For requests with one stack key: each run's losses, or its loss with the gradients added to `.grad`."""
    states, work = [request.state for request in requests], requests[0].work
    snapshots = [state.compiled.snapshot for state in states]
    try:
        with reported(), _without_loop_warnings(), torch.enable_grad():
            stack = Stack(states, snapshots)
            if isinstance(work, int):
                answers = _backward(stack, work)
            else:
                answers = _train(stack, states, np.stack([request.work for request in requests], axis=1))
            stack.store_buffers()
            return answers
    finally:
        snapshots[0].restore()


def _backward(stack: Stack, draw: int) -> list[Any]:
    losses, gradients = stack.losses_and_gradients(0, draw)
    for run, parameters in enumerate(stack.parameters):
        for parameter, gradient in zip(parameters, gradients, strict=True):
            if gradient is not None:
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                parameter.grad += gradient[run]
    return list(losses.unbind())


def _train(stack: Stack, states: Sequence[RunState], lr_factors: np.ndarray) -> list[Any]:
    optimizers: list[Any] = [state.optimizer for state in states]
    tensors = stack_tensors(optimizers, [state.clip for state in states], lr_factors, stack.weights)
    update, targets = make_step(optimizers[0], tensors), stack.segments(tensors.gradients)
    active: list[bool] = []
    for index in range(len(lr_factors)):
        tensors.losses[index], gradients = stack.losses_and_gradients(index)
        if active != (reached := [gradient is not None for gradient in gradients]):
            active = reached
            tensors.active.copy_(torch.tensor(active))
        for target, gradient in zip(targets, gradients, strict=True):
            if gradient is not None:
                target.copy_(gradient)
        update(index)
        if (index + 1) % _STEPS_BETWEEN_DIVERGENCE_CHECKS == 0 and tensors.diverged.all():
            break
    stack.store_weights()
    slots = [list(optimizer.slots.values()) for optimizer in optimizers]
    unflatten(tensors.first, [[slot.first for slot in row] for row in slots])
    unflatten(tensors.second, [[slot.second for slot in row] for row in slots])
    answers = []
    for row, losses in zip(slots, tensors.losses.T.numpy(force=True), strict=True):
        updates = int(np.isfinite(losses).cumprod().sum())
        for slot, moved in zip(row, active, strict=True):
            slot.count += updates * moved
        answers.append(losses[: updates + 1])
    return answers


@contextmanager
def _without_loop_warnings() -> Iterator[None]:
    """vmap loops over the runs for a few rare operators, which is slower but right."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="There is a performance drop")
        yield
