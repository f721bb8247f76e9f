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

from stagebench.training.checks.mistakes import reported
from stagebench.training.checks.trial_step import TriedStep
from stagebench.training.engines.protocol import Auditor, Mode
from stagebench.training.engines.vmap.kinds import Kind
from stagebench.training.engines.vmap.stack import Stack, trained_parameters, without_loop_warnings
from stagebench.training.engines.vmap.steps import Steps
from stagebench.training.engines.vmap.update import Tapes, tapes_for
from stagebench.training.run import RunState
from stagebench_kernels.errors import InputError, Unsupported
from stagebench_kernels.stacked.batching.counter_draws import draws_for


@dataclass(frozen=True, eq=False)
class Request:
    state: RunState
    lr_factors: np.ndarray | None  # for whole steps; None asks for one backward pass
    random_state: Tensor  # of the run's generator, which serving advances
    evaluation: int = 0  # which of its step's backward passes it asks for
    auditor: Auditor | None = None

    def stack_key(self) -> Hashable:
        """Among the requests of one kind."""
        state, order = self.state, self.state.order
        batches = (order.rows, order.batch_size, state.step % order.steps_per_epoch)
        if self.lr_factors is None:
            return batches, self.evaluation
        tapes = state.update and (*state.update.tapes, state.update.table(self.lr_factors).choices.tobytes())
        return batches, len(self.lr_factors), state.builtin and state.builtin.settings, tapes


@dataclass(eq=False)
class Seat:
    """What vmap keeps on a run, from one selection of the engine to the next."""

    step: TriedStep
    patterns: dict[tuple[int, str], Any]  # that its layers hold
    kind: Kind = field(init=False)
    number: int = field(default_factory=itertools.count().__next__)
    kept: tuple[Any, Steps] | None = None  # on a stack's first run: that stack, for the next call
    most_runs: float = math.inf  # in its stack, once a larger one has run out of memory


class _TooLarge(BaseException):
    """The stack ran out of memory before it changed any run. `reported` must let it pass."""


def in_halves(requests: Sequence[Request], serve: Callable[[Sequence[Request]], list[Any]]) -> list[Any]:
    """Runs that do not fit in memory together take turns."""
    seats, half = [request.state.compiled for request in requests], -(-len(requests) // 2)
    if all(len(requests) <= seat.most_runs for seat in seats):
        with suppress(_TooLarge):
            return serve(requests)
        if len(requests) == 1:
            raise InputError(
                "the GPU has too little memory for the step of one run", where=requests[0].state.loss.where
            )
        for seat in seats:
            seat.most_runs = half
    answers = []
    for part in (requests[:half], requests[half:]):
        _release(seats)
        answers += in_halves(part, serve)
    return answers


def _release(seats: Sequence[Seat]) -> None:
    for seat in seats:
        seat.kept = None
    gc.collect()  # an exception's frames hold a stack in a cycle


def serve(requests: Sequence[Request], audit: Mode | None = None) -> list[Any]:
    """For requests with one stack key: each run's losses, or its loss with the gradients added to `.grad`.

    For an `audit`, the step is taken under that mode in a new stack, and only the last run is changed.
    """
    states, first = [request.state for request in requests], requests[0]
    runs = slice(-1 if audit else 0, None)
    random_states = [request.random_state for request in requests]
    draws, seat = draws_for(random_states, first.state.device), first.state.compiled
    new_stack = partial(Stack, states, draws, audit or nullcontext, seat.kind.generated)
    try:
        with reported(passing=Unsupported), without_loop_warnings(), torch.no_grad():
            if first.lr_factors is None:
                with _within_memory():
                    stack = new_stack()
                    evaluation = stack.evaluate_once(states, evaluation=first.evaluation)
                answers = _hand_out(states, runs, *evaluation)
            else:
                lr_factors = np.array([request.lr_factors for request in requests])
                tapes = tapes_for(states, lr_factors)
                with _within_memory():
                    steps = Steps(new_stack(), states, tapes) if audit else _kept(states, new_stack, tapes)
                    stack = steps.stack
                    stack.draws.restart(random_states)
                    answers = steps.take(states, lr_factors)
                steps.store(states, answers, runs)
            stack.store(runs)
            for random_state, generator in zip(
                random_states[runs], stack.draws.generators[runs], strict=False
            ):
                random_state.copy_(generator.get_state())
            return answers
    finally:
        seat.step.snapshot.restore()


@contextmanager
def _within_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise _TooLarge from None


def _hand_out(
    states: Sequence[RunState], runs: slice, losses: Tensor, gradients: list[Tensor | None]
) -> list[Any]:
    for run, state in list(enumerate(states))[runs]:
        for parameter, gradient in zip(trained_parameters(state).values(), gradients, strict=True):
            if gradient is not None:
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                parameter.grad += gradient[run]
    return list(losses.detach().unbind())


def _kept(states: Sequence[RunState], new_stack: Callable[[], Stack], tapes: Tapes | None) -> Steps:
    """The stack and its graphs serve the next call too, if that is for the same runs and tapes."""
    seats = [state.compiled for state in states]
    key = [seat.number for seat in seats], tapes, states[0].builtin and states[0].builtin.settings
    if seats[0].kept is None or seats[0].kept[0] != key:
        for seat in seats:
            seat.kept = None
        seats[0].kept = key, Steps(new_stack(), states, tapes)
    return seats[0].kept[1]
