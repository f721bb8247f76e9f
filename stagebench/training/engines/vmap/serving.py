"""Serves the requests of runs that can share a stack."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stagebench.training.engines.protocol import Mode
from stagebench.training.engines.vmap.counter_draws import draws_for
from stagebench.training.engines.vmap.kinds import Kind
from stagebench.training.engines.vmap.rules import StackingMode
from stagebench.training.engines.vmap.stack import Stack, without_loop_warnings
from stagebench.training.engines.vmap.steps import Steps
from stagebench.training.engines.vmap.update import tapes_and_numbers
from stagebench.training.engines.vmap.window import batch_size
from stagebench.training.guard.snapshot import Snapshot
from stagebench.training.inspection import StepProfile
from stagebench.training.mistakes import reported
from stagebench.training.state import BuiltinOptimizer, RunState


@dataclass(frozen=True, eq=False)
class Request:
    state: RunState
    lr_factors: np.ndarray | None  # for whole steps; None asks for one backward pass
    random_state: Tensor  # of the run's generator, which serving advances
    evaluation: int = 0  # which of its step's backward passes it asks for

    def stack_key(self) -> Hashable:
        state, order, optimizer = self.state, self.state.order, self.state.optimizer
        batches = (order.rows, order.batch_size, state.step % order.steps_per_epoch)
        if self.lr_factors is None:
            return state.compiled.kind, batches, self.evaluation
        settings = isinstance(optimizer, BuiltinOptimizer) and (
            (optimizer.rule, optimizer.betas, optimizer.eps, optimizer.momentum)
        )
        tapes = state.update and (*state.update.tapes, state.update.table(self.lr_factors).choices.tobytes())
        return state.compiled.kind, batches, len(self.lr_factors), settings, tapes


@dataclass(eq=False)
class Seat:
    """A run's place in stacks, from one admission to the next. The first run of a stack keeps it."""

    kind: Kind
    snapshot: Snapshot
    profile: StepProfile
    number: int = field(default_factory=itertools.count().__next__)
    served: object = field(default_factory=object)  # the same for the runs that last took steps together
    kept: tuple[Any, Steps] | None = None


def serve(requests: Sequence[Request], mode: Mode, keeps: bool) -> list[Any]:
    """For requests with one stack key: each run's losses, or its loss with the gradients added to `.grad`.

    With `keeps`, the stack and its graphs serve the next call too, if that is for the same runs.
    """
    states, first = [request.state for request in requests], requests[0]
    random_states = [request.random_state for request in requests]
    lr_factors = [request.lr_factors for request in requests if request.lr_factors is not None]

    def new_stack() -> Stack:
        return Stack(states, StackingMode(draws_for(random_states, first.state.device)), mode)

    try:
        with reported(), without_loop_warnings(), torch.enable_grad():
            if lr_factors:
                stack, answers = _train(states, np.stack(lr_factors, axis=1), random_states, new_stack, keeps)
            else:
                answers = _backward(stack := new_stack(), states, first.evaluation)
            stack.store_buffers()
            for random_state, generator in zip(random_states, stack.draws.generators, strict=False):
                random_state.copy_(generator.get_state())
            return answers
    finally:
        first.state.compiled.snapshot.restore()


def _backward(stack: Stack, states: Sequence[RunState], evaluation: int) -> list[Any]:
    stack.load()
    stack.window.move_to(states, range(1))
    losses, gradients = stack.losses_and_gradients(batch_size(states[0], 0), evaluation)
    for run, parameters in enumerate(stack.parameters):
        for parameter, gradient in zip(parameters, gradients, strict=True):
            if gradient is not None:
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                parameter.grad += gradient[run]
    return list(losses.unbind())


def _train(
    states: Sequence[RunState],
    lr_factors: np.ndarray,
    random_states: list[Tensor],
    new_stack: Callable[[], Stack],
    keeps: bool,
) -> tuple[Stack, list[Any]]:
    seat, update = states[0].compiled, states[0].update
    choices, numbers = tapes_and_numbers(states, lr_factors)
    tapes = update and {choice: update.tapes[choice] for choice in choices}
    key = [state.compiled.number for state in states], tapes, numbers.shape[2]
    if keeps and seat.kept is not None and seat.kept[0] == key:
        steps = seat.kept[1]
        steps.stack.draws.restart(random_states)
    else:
        for state in states if keeps else ():
            state.compiled.kept = None
        steps = Steps(new_stack(), states, seat.kind.reached, set(choices), numbers.shape[2])
        seat.kept = (key, steps) if keeps else seat.kept
    served = object()
    for state in states if keeps else ():
        state.compiled.served = served
    return steps.stack, steps.take(states, lr_factors, choices, numbers)
