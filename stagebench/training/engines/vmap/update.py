"""Plays the runs' recorded update on their stack."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stagebench.training.engines.vmap.stack import Stack
from stagebench.training.engines.vmap.window import upload
from stagebench.training.state import RunState
from stagebench.training.updates.tape import Call, Ref, Tape, leaves, play

Evaluation = tuple[Tensor, list[Tensor | None]]  # the stack's losses and gradients


class _Player:
    """Sees one run's share of each tensor."""

    def __init__(self, places: dict[int, Tensor], gradients: dict[int, Tensor], loss: Tensor, row: Tensor):
        self._places, self._gradients, self._loss, self._row = places, gradients, loss, row

    def place(self, number: int, shape: Any, dtype: torch.dtype) -> Tensor:
        return self._places[number]

    def gradient(self, place: int, shape: Any, dtype: torch.dtype) -> Tensor:
        return self._gradients[place].clone(memory_format=torch.contiguous_format)  # autograd's may overlap

    def loss(self) -> Tensor:
        return self._loss.clone()

    def number(self, column: int, dtype: torch.dtype) -> Tensor:
        return self._row[column].to(dtype)

    def cast(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        return tensor.to(dtype, copy=True)

    def write(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source)

    def run(self, call: Call, args: Any, kwargs: Any) -> Any:
        assert callable(call.function)
        if call.function.__name__ == "addmm" and call.dtype.itemsize < 4:  # vmap would round three times
            return call.function(*[each.float() for each in args], **kwargs).to(call.dtype)
        result = call.function(*args, **kwargs)
        if next(leaves((args, kwargs), Tensor), None) is None:  # each run may go on to write its own values
            return self._row.new_empty(result.shape, dtype=result.dtype).copy_(result)
        return result


def tapes_and_numbers(states: Sequence[RunState], lr_factors: np.ndarray) -> tuple[list[int], np.ndarray]:
    """The tape of each step, and its numbers [steps, runs, columns]. `lr_factors` is [steps, runs]."""
    if states[0].update is None:
        return [0] * len(lr_factors), np.empty((*lr_factors.shape, 0))
    tables = [state.update.table(factors) for state, factors in zip(states, lr_factors.T, strict=True)]
    columns = min(table.numbers.shape[1] for table in tables)
    return tables[0].choices.tolist(), np.stack([table.numbers[:, :columns] for table in tables], axis=1)


class StackedUpdate:
    def __init__(self, stack: Stack, states: Sequence[RunState], choices: set[int], columns: int) -> None:
        """For the tapes with these numbers, and tables of that many columns. The runs have the same tapes."""
        self._window, places = stack.window, states[0].update.places
        self._tapes: dict[int, Tape] = {choice: states[0].update.tapes[choice] for choice in choices}
        self._later = {choice: _needed_later(tape) for choice, tape in self._tapes.items()}
        self._numbers = stack.weights.new_zeros((*stack.window.losses.shape, columns), dtype=torch.float64)
        numbered = {id(tensor): place for place, tensor in enumerate(places.tensors)}
        self._trained = [numbered[id(parameter)] for parameter in stack.parameters[0]]
        used = {place for tape in self._tapes.values() for place, *_ in tape.arguments_of("place")}
        self._own = [place for place in used if place >= places.owned]  # those that the stack does not hold
        self._places = {
            place: stack.stacked(tensor)
            if place < places.owned
            else tensor.new_empty((len(states), *tensor.shape), device=states[0].device)
            for place, tensor in enumerate(places.tensors)
            if place in used
        }
        self._finite = stack.weights.new_ones(len(states), dtype=torch.bool)  # each run's losses so far
        self._last_finite = [torch.zeros_like(tensor) for tensor in self._places.values()]

    @property
    def written(self) -> list[Tensor]:
        return [self._finite, *self._last_finite, *(self._places[place] for place in self._own)]

    @torch.no_grad()
    def load(self, states: Sequence[RunState], numbers: np.ndarray) -> None:
        """`numbers` is [steps, runs, columns]."""
        self._table = numbers
        self._finite.fill_(True)
        for place in self._own:
            self._places[place].copy_(torch.stack([state.update.places.tensors[place] for state in states]))

    def move_to(self, steps: range) -> None:
        upload(self._numbers, self._table[steps])

    def apply(self, choice: int, first: Evaluation, evaluate: Callable[[int], Evaluation]) -> None:
        """A run that has diverged computes on, and `store` takes that back."""
        for tensor, saved in zip(self._places.values(), self._last_finite, strict=True):
            self._choose(tensor, saved, out=saved)
        self._finite &= first[0].isfinite()
        numbers, values = self._window.current(self._numbers), dict[int, Tensor]()
        for part, (calls, later) in enumerate(
            zip(self._tapes[choice].parts, self._later[choice], strict=True)
        ):
            losses, found = evaluate(part) if part else first
            gradients = {place: x for place, x in zip(self._trained, found, strict=True) if x is not None}

            def one_run(values: Any, *inputs: Any, calls: Any = calls, later: Any = later) -> Any:
                play(calls, values, _Player(*inputs))
                return {ref: values[ref] for ref in later}

            with torch.no_grad():
                values = torch.func.vmap(one_run)(values, self._places, gradients, losses, numbers)

    @torch.no_grad()
    def store(self, states: Sequence[RunState]) -> None:
        for tensor, saved in zip(self._places.values(), self._last_finite, strict=True):
            self._choose(tensor, saved, out=tensor)
        written = frozenset().union(*(tape.written for tape in self._tapes.values()))
        for place in written.intersection(self._own):
            targets = [state.update.places.tensors[place].data for state in states]
            torch._foreach_copy_(targets, self._places[place].to(targets[0].device).unbind())

    def _choose(self, if_finite: Tensor, otherwise: Tensor, out: Tensor) -> None:
        torch.where(self._finite.view(-1, *[1] * (out.dim() - 1)), if_finite, otherwise, out=out)


def _needed_later(tape: Tape) -> list[list[Ref]]:
    """For each part, the results so far that a later part reads."""
    read: set[Ref] = set()
    needed = []
    for calls in reversed(tape.parts):
        needed.append(sorted(read))
        read.update(leaves([(call.args, call.kwargs) for call in calls], Ref))
        read.difference_update(ref for call in calls for ref in call.results)
    return needed[::-1]
