"""Serves the requests of runs that can share a stack."""

import gc
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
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
from stagebench_kernels.errors import InputError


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
    most_runs: float = math.inf  # in its stack, once a larger one has run out of memory


class _TooLarge(BaseException):
    """The stack ran out of memory before it changed any run. `reported` must let it pass."""


def serve(requests: Sequence[Request], steadied: Mode | None) -> list[Any]:
    """For requests with one stack key: each run's losses, or its loss with the gradients added to `.grad`.

    `steadied` is the audit's mode for the step. Runs that do not fit in memory together take turns by halves.
    """
    seats, half = [request.state.compiled for request in requests], -(-len(requests) // 2)
    if all(len(requests) <= seat.most_runs for seat in seats):
        with suppress(_TooLarge):
            return _serve_together(requests, steadied)
        if len(requests) == 1:
            raise InputError(
                "the GPU has too little memory for the step of one run", where=requests[0].state.loss.where
            )
        for seat in seats:
            seat.most_runs = half
    answers = []
    for part in (requests[:half], requests[half:]):
        _release(seats)
        answers += serve(part, steadied)
    return answers


def _release(seats: Sequence[Seat]) -> None:
    for seat in seats:
        seat.kept = None
    gc.collect()  # an exception's frames hold a stack in a cycle


def _serve_together(requests: Sequence[Request], steadied: Mode | None) -> list[Any]:
    states, first = [request.state for request in requests], requests[0]
    random_states = [request.random_state for request in requests]
    mode = StackingMode(draws_for(random_states, first.state.device))
    new_stack = partial(Stack, states, mode, steadied or nullcontext, first.state.compiled.kind.generated)
    try:
        with reported(), without_loop_warnings(), torch.no_grad():
            if first.lr_factors is None:
                with _within_memory():
                    stack = new_stack()
                    evaluation = stack.evaluate_once(states, evaluation=first.evaluation)
                answers = _hand_out(states, *evaluation)
            else:
                lr_factors = np.array([request.lr_factors for request in requests])
                tapes = tapes_for(states, lr_factors)
                with _within_memory():
                    steps = Steps(new_stack(), states, tapes) if steadied else _kept(states, new_stack, tapes)
                    stack = steps.stack
                    stack.draws.restart(random_states)
                    answers = steps.take(states, lr_factors)
                steps.store(states, answers)
            stack.store()
            for random_state, generator in zip(random_states, stack.draws.generators, strict=False):
                random_state.copy_(generator.get_state())
            return answers
    finally:
        first.state.compiled.snapshot.restore()


@contextmanager
def _within_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise _TooLarge from None


def _hand_out(states: Sequence[RunState], losses: Tensor, gradients: list[Tensor | None]) -> list[Any]:
    for run, state in enumerate(states):
        for parameter, gradient in zip(trained_parameters(state).values(), gradients, strict=True):
            if gradient is not None:
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                parameter.grad += gradient[run]
    return list(losses.detach().unbind())


def _kept(states: Sequence[RunState], new_stack: Callable[[], Stack], tapes: Tapes | None) -> Steps:
    """The stack and its graphs serve the next call too, if that is for the same runs and tapes."""
    seats, served = [state.compiled for state in states], object()
    key = [seat.number for seat in seats], tapes
    if seats[0].kept is None or seats[0].kept[0] != key:
        for seat in seats:
            seat.kept = None
        seats[0].kept = key, Steps(new_stack(), states, tapes)
    for seat in seats:
        seat.served = served
    return seats[0].kept[1]
