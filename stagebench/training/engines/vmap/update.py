"""Plays the runs' recorded update on their stack."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stagebench.training.engines.vmap.stack import Evaluation, Stack, gather, scatter
from stagebench.training.engines.vmap.window import upload
from stagebench.training.run import RunState
from stagebench.training.updates.tape import Ref, Tape, TapedCall, play
from stagebench_kernels.modes import leaves


class Tapes(NamedTuple):
    """What some steps of a stack play. Its runs have the same tapes, and numbers of their own."""

    by_choice: dict[int, Tape]
    columns: int  # of the table of numbers


def tapes_for(states: Sequence[RunState], lr_factors: np.ndarray) -> Tapes | None:
    if (update := states[0].update) is None:
        return None
    tables = [state.update.table(factors) for state, factors in zip(states, lr_factors, strict=True)]
    by_choice = {choice: update.tapes[choice] for choice in tables[0].choices.tolist()}
    return Tapes(by_choice, min(table.numbers.shape[1] for table in tables))


@dataclass
class _Player:
    """Sees one run's share of each tensor."""

    _places: dict[int, Tensor]
    _gradients: dict[int, Tensor]
    _loss: Tensor
    _row: Tensor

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

    def run(self, call: TapedCall, args: Any, kwargs: Any) -> Any:
        assert callable(call.function)
        if call.function.__name__ == "addmm" and call.dtype.itemsize < 4:  # vmap would round three times
            return call.function(*[each.float() for each in args], **kwargs).to(call.dtype)
        result = call.function(*args, **kwargs)
        if not leaves((args, kwargs), Tensor):  # each run may go on to write its own values
            return self._row.new_empty(result.shape, dtype=result.dtype).copy_(result)
        return result


class StackedUpdate:
    def __init__(self, stack: Stack, states: Sequence[RunState], tapes: Tapes) -> None:
        self._window, places, (self._tapes, columns) = stack.window, states[0].update.places, tapes
        self._later = {choice: _read_later(tape) for choice, tape in self._tapes.items()}
        self._numbers = stack.weights.new_zeros((*stack.window.losses.shape, columns), dtype=torch.float64)
        numbered = {id(tensor): place for place, tensor in enumerate(places.tensors)}
        self._trained = [numbered[id(parameter)] for parameter in stack.trained]
        used = {
            place: places.tensors[place]
            for tape in self._tapes.values()
            for place, *_ in tape.arguments_of("place")
        }
        self._own = {  # those that the stack does not hold
            place: tensor.new_empty((len(states), *tensor.shape), device=states[0].device)
            for place, tensor in used.items()
            if place >= places.owned
        }
        self._places = {
            place: stack.tensors[id(x)] for place, x in used.items() if place < places.owned
        } | self._own
        self._finite = stack.weights.new_ones(len(states), dtype=torch.bool)  # each run's losses so far
        self._last_finite = [torch.zeros_like(tensor) for tensor in self._places.values()]
        self.written = [self._finite, *self._last_finite, *self._own.values()]

    def load(self, states: Sequence[RunState], lr_factors: np.ndarray) -> None:
        tables = [state.update.table(factors) for state, factors in zip(states, lr_factors, strict=True)]
        self._table = np.stack([table.numbers[:, : self._numbers.shape[2]] for table in tables], axis=1)
        self._lr_factors = lr_factors
        self._finite.fill_(True)
        gather(self._own.values(), _rows(states, self._own))

    def move_to(self, steps: range) -> None:
        upload(self._numbers, self._table[steps])

    def apply(self, choice: int, first: Evaluation, evaluate: Callable[[int], Evaluation]) -> None:
        """A run that has diverged computes on, and `store` takes that back."""
        if not any(tape.written or len(tape.parts) > 1 for tape in self._tapes.values()):
            return  # the update is a scheduler's, say, and changes only numbers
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
                return {ref: values[ref] for ref in later & values.keys()}

            values = torch.func.vmap(one_run)(values, self._places, gradients, losses, numbers)

    def store(self, states: Sequence[RunState], losses: list[np.ndarray], runs: slice) -> None:
        for tensor, saved in zip(self._places.values(), self._last_finite, strict=True):
            self._choose(tensor, saved, out=tensor)
        written = self._own.keys() & {place for tape in self._tapes.values() for place in tape.written}
        scatter(map(self._own.__getitem__, written), _rows(states, written), runs)
        for state, factors, own in zip(states[runs], self._lr_factors[runs], losses[runs], strict=True):
            state.update.advance(factors, own)

    def _choose(self, if_finite: Tensor, otherwise: Tensor, out: Tensor) -> None:
        torch.where(self._finite.view(-1, *[1] * (out.dim() - 1)), if_finite, otherwise, out=out)


def _rows(states: Sequence[RunState], places: Iterable[int]) -> list[list[Tensor]]:
    return [[state.update.places.tensors[place].data for place in places] for state in states]


def _read_later(tape: Tape) -> list[set[Ref]]:
    """For each part, the results that the later parts read."""
    arguments = [[(call.args, call.kwargs) for call in calls] for calls in tape.parts]
    return [set(leaves(arguments[part + 1 :], Ref)) for part in range(len(arguments))]
