"""Serves the requests of runs that can share a stack."""

import functools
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
from stagebench.training.engines.vmap.update import StackedUpdate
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
        settings = isinstance(optimizer, BuiltinOptimizer) and (
            (optimizer.rule, optimizer.betas, optimizer.eps, optimizer.momentum)
        )
        tapes = state.update and (*state.update.tapes, state.update.table(self.lr_factors).choices.tobytes())
        return state.compiled.kind, batches, len(self.lr_factors), settings, tapes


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
    fused = isinstance(states[0].optimizer, BuiltinOptimizer) and FusedUpdate(stack, states, lr_factors)
    recorded = states[0].update and StackedUpdate(stack, states, lr_factors)
    losses = fused.tensors.losses if fused else stack.weights.new_zeros(lr_factors.shape)
    for index in range(len(lr_factors)):
        losses[index], gradients = stack.losses_and_gradients(index)
        if fused:
            fused.apply(index, gradients)
        if recorded:
            recorded.apply(
                index, (losses[index], gradients), functools.partial(stack.losses_and_gradients, index)
            )
        if (index + 1) % _STEPS_BETWEEN_DIVERGENCE_CHECKS == 0 and (~losses.isfinite()).any(0).all():
            break
    finite = np.isfinite(by_run := losses.T.numpy(force=True)).cumprod(axis=1).sum(axis=1).tolist()
    answers = [row[: updates + 1] for row, updates in zip(by_run, finite, strict=True)]
    if recorded:
        recorded.store()
        for state, factors, answer in zip(states, lr_factors.T, answers, strict=True):
            state.update.advance(factors, answer)
    if fused:
        fused.store(finite)
    stack.store_weights()
    return answers


class FusedUpdate:
    def __init__(self, stack: Stack, states: Sequence[RunState], lr_factors: np.ndarray) -> None:
        optimizers: list[Any] = [state.optimizer for state in states]
        self.tensors = stack_tensors(optimizers, [state.clip for state in states], lr_factors, stack.weights)
        self._step, self._targets = (
            make_step(optimizers[0], self.tensors),
            stack.segments(self.tensors.gradients),
        )
        self._slots = [list(optimizer.slots.values()) for optimizer in optimizers]
        self._active = states[0].compiled.kind.reached
        self.tensors.active.copy_(torch.tensor(self._active))

    def apply(self, index: int, gradients: list[Tensor | None]) -> None:
        for target, gradient in zip(self._targets, gradients, strict=True):
            if gradient is not None:
                target.copy_(gradient)
        self._step(index)

    def store(self, updates: list[int]) -> None:
        unflatten(self.tensors.first, [[slot.first for slot in row] for row in self._slots])
        unflatten(self.tensors.second, [[slot.second for slot in row] for row in self._slots])
        for row, count in zip(self._slots, updates, strict=True):
            for slot, moved in zip(row, self._active, strict=True):
                slot.count += count * moved
