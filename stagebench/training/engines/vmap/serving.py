"""Serves the requests of runs that can share a stack."""

import itertools
from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stagebench.training.engines.protocol import Mode
from stagebench.training.engines.vmap.counter_draws import draws_for
from stagebench.training.engines.vmap.kinds import Kind
from stagebench.training.engines.vmap.rules import StackingMode
from stagebench.training.engines.vmap.stack import Stack, trained_parameters, without_loop_warnings
from stagebench.training.engines.vmap.steps import Steps
from stagebench.training.engines.vmap.update import Tapes, tapes_for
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


def serve(requests: Sequence[Request], steadied: Mode | None) -> list[Any]:
    """For requests with one stack key: each run's losses, or its loss with the gradients added to `.grad`.

    `steadied` is the audit's mode for the step.
    """
    states, first = [request.state for request in requests], requests[0]
    random_states = [request.random_state for request in requests]
    mode = StackingMode(draws_for(random_states, first.state.device))
    try:
        with reported(), without_loop_warnings(), torch.no_grad():
            if first.lr_factors is None:
                stack = Stack(states, mode, steadied or nullcontext)
                answers = _backward(stack, states, first.evaluation)
            else:
                lr_factors = np.array([request.lr_factors for request in requests])
                tapes = tapes_for(states, lr_factors)
                steps = (
                    Steps(Stack(states, mode, steadied), states, tapes)
                    if steadied
                    else _kept(states, mode, tapes)
                )
                stack = steps.stack
                stack.draws.restart(random_states)
                answers = steps.take(states, lr_factors)
            stack.store()
            for random_state, generator in zip(random_states, stack.draws.generators, strict=False):
                random_state.copy_(generator.get_state())
            return answers
    finally:
        first.state.compiled.snapshot.restore()


def _backward(stack: Stack, states: Sequence[RunState], evaluation: int) -> list[Any]:
    losses, gradients = stack.evaluate_once(states, evaluation=evaluation)
    for run, state in enumerate(states):
        for parameter, gradient in zip(trained_parameters(state).values(), gradients, strict=True):
            if gradient is not None:
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                parameter.grad += gradient[run]
    return list(losses.detach().unbind())


def _kept(states: Sequence[RunState], mode: StackingMode, tapes: Tapes | None) -> Steps:
    """The stack and its graphs serve the next call too, if that is for the same runs and tapes."""
    seats, served = [state.compiled for state in states], object()
    key = [seat.number for seat in seats], tapes
    if seats[0].kept is None or seats[0].kept[0] != key:
        for seat in seats:
            seat.kept = None
        seats[0].kept = key, Steps(Stack(states, mode), states, tapes)
    for seat in seats:
        seat.served = served
    return seats[0].kept[1]
