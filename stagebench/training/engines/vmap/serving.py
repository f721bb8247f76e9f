"""Serves the requests of runs that can share a stack."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stagebench.training.engines.protocol import Mode
from stagebench.training.engines.vmap.draws import Draws
from stagebench.training.engines.vmap.optimizer import make_step, stack_tensors, unflatten
from stagebench.training.engines.vmap.rules import StackingMode
from stagebench.training.engines.vmap.stack import Stack, without_loop_warnings
from stagebench.training.mistakes import reported
from stagebench.training.state import BuiltinOptimizer, RunState

_STEPS_BETWEEN_DIVERGENCE_CHECKS = 32  # each check makes a GPU wait for the host


@dataclass(frozen=True, eq=False)
class Request:
    state: RunState
    lr_factors: np.ndarray | None  # for whole steps; None asks for one backward pass
    random_state: Tensor  # of the run's generator, which serving advances

    def stack_key(self) -> Hashable:
        state, order, optimizer = self.state, self.state.order, self.state.optimizer
        batches = (order.rows, order.batch_size, state.step % order.steps_per_epoch)
        if self.lr_factors is None:
            return state.compiled.kind, batches
        assert isinstance(optimizer, BuiltinOptimizer)
        settings = (optimizer.rule, optimizer.betas, optimizer.eps, optimizer.momentum)
        return state.compiled.kind, batches, len(self.lr_factors), settings


def serve(requests: Sequence[Request], mode: Mode) -> list[Any]:
    """For requests with one stack key: each run's losses, or its loss with the gradients added to `.grad`."""
    states = [request.state for request in requests]
    lr_factors = [request.lr_factors for request in requests if request.lr_factors is not None]
    snapshots = [state.compiled.snapshot for state in states]
    draws = Draws([request.random_state for request in requests], states[0].device)
    try:
        with reported(), without_loop_warnings(), torch.enable_grad():
            stack = Stack(states, snapshots, StackingMode(draws), mode)
            answers = _train(stack, states, np.stack(lr_factors, axis=1)) if lr_factors else _backward(stack)
            stack.store_buffers()
            for request, generator in zip(requests, draws.generators, strict=False):
                request.random_state.copy_(generator.get_state())
            return answers
    finally:
        snapshots[0].restore()


def _backward(stack: Stack) -> list[Any]:
    losses, gradients = stack.losses_and_gradients(0)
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
    active = states[0].compiled.kind.reached
    tensors.active.copy_(torch.tensor(active))
    for index in range(len(lr_factors)):
        tensors.losses[index], gradients = stack.losses_and_gradients(index)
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
