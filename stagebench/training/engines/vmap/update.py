"""Plays the runs' recorded update on their stack."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stagebench.training.engines.vmap.stack import Stack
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


class StackedUpdate:
    def __init__(self, stack: Stack, states: Sequence[RunState], lr_factors: np.ndarray) -> None:
        """`lr_factors` is [steps, runs]. The runs take the same tape at each step."""
        updates = [state.update for state in states]
        tables = [update.table(factors) for update, factors in zip(updates, lr_factors.T, strict=True)]
        self._tapes: list[Tape] = [updates[0].tapes[choice] for choice in tables[0].choices]
        width = min(table.numbers.shape[1] for table in tables)
        numbers = np.stack([table.numbers[:, :width] for table in tables], axis=1)
        self._numbers = torch.from_numpy(numbers).to(states[0].device)
        places = updates[0].places
        numbered = {id(tensor): place for place, tensor in enumerate(places.tensors)}
        self._trained = [numbered[id(parameter)] for parameter in stack.parameters[0]]
        self._places: dict[int, Tensor] = {}
        self._own: dict[int, list[Tensor]] = {}  # the runs' tensors that the stack does not hold
        self._diverged: dict[int, list[Tensor]] = {}  # by run, its places as they were then
        self._later = {id(tape): _needed_later(tape) for tape in updates[0].tapes}
        for tape in {id(tape): tape for tape in self._tapes}.values():
            for place, *_ in tape.arguments_of("place"):
                if place < places.owned:
                    self._places[place] = stack.stacked(places.tensors[place])
                elif place not in self._own:
                    self._own[place] = [update.places.tensors[place] for update in updates]
                    self._places[place] = torch.stack(self._own[place]).detach()

    def apply(self, index: int, first: Evaluation, evaluate: Callable[[], Evaluation]) -> None:
        tape, values = self._tapes[index], dict[int, Tensor]()
        for run in set((~first[0].isfinite()).nonzero().flatten().tolist()) - self._diverged.keys():
            self._diverged[run] = [tensor[run].clone() for tensor in self._places.values()]
        for part, (calls, later) in enumerate(zip(tape.parts, self._later[id(tape)], strict=True)):
            losses, found = evaluate() if part else first
            gradients = {place: x for place, x in zip(self._trained, found, strict=True) if x is not None}

            def one_run(values: Any, *inputs: Any, calls: Any = calls, later: Any = later) -> Any:
                play(calls, values, _Player(*inputs))
                return {ref: values[ref] for ref in later}

            with torch.no_grad():
                values = torch.func.vmap(one_run)(
                    values, self._places, gradients, losses, self._numbers[index]
                )

    @torch.no_grad()
    def store(self) -> None:
        for run, saved in self._diverged.items():
            for tensor, values in zip(self._places.values(), saved, strict=True):
                tensor[run] = values
        written = frozenset().union(*{tape.written for tape in self._tapes})
        for place in written & self._own.keys():
            torch._foreach_copy_([each.data for each in self._own[place]], self._places[place].unbind())


def _needed_later(tape: Tape) -> list[list[Ref]]:
    """For each part, the results so far that a later part reads."""
    read: set[Ref] = set()
    needed = []
    for calls in reversed(tape.parts):
        needed.append(sorted(read))
        read.update(leaves([(call.args, call.kwargs) for call in calls], Ref))
        read.difference_update(ref for call in calls for ref in call.results)
    return needed[::-1]
