"""What one whole step did to all that its update keeps, and whether the user's own Python does the same."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from stagebench.training import streams
from stagebench.training.guard.snapshot import geometry
from stagebench.training.outcome import EXPLODING, ROUNDING, as_array, close, finite_norm
from stagebench.training.plain_step import PlainStep
from stagebench.training.state import BuiltinOptimizer, RunState
from stagebench.training.updates.places import Places, Slot
from stagebench.training.updates.tape import Unrecordable


class Kept(NamedTuple):
    tensors: list[np.ndarray]  # by place, and then a built-in optimiser's moments
    numbers: list[Any]  # by cell
    stray: str  # names other state that has changed

    @property
    def exploding(self) -> bool:
        return any(np.isnan(x).any() or finite_norm(x) > EXPLODING for x in self.tensors)


def kept_by(state: RunState) -> Kept:
    """Follows the Python where it has put a new tensor in an old one's slot."""
    places: Places = state.update.places
    try:
        numbers, tensors = places.changes()
        stray = next((places.name_of(slot) for slot in numbers if slot not in places.slots), "")
    except Unrecordable as change:
        numbers, tensors, stray = {}, {}, change.name
    new = {id(tensor): tensors[slot] for slot, tensor in places.held() if slot in tensors} if tensors else {}
    cells = [
        numbers.get(cell, number) if isinstance(cell, Slot) else new.get(id(cell), cell).item()
        for cell, number in places.read()
    ]
    values = [new.get(id(each), each) for each in places.tensors]
    if isinstance(state.optimizer, BuiltinOptimizer) and state.optimizer.keeps_mean:
        values += [moment for slot in state.optimizer.slots.values() for moment in (slot.first, slot.second)]
    return Kept(list(map(as_array, values)), cells, stray)


@contextmanager
def undone(state: RunState) -> Iterator[None]:
    """Takes back what plain steps do to Python's objects. The tensors' values are left to a checkpoint."""
    places: Places = state.update.places
    memory = [(tensor, tensor.data) for tensor in places.reach.arrays]
    generators = streams.capture(state.device)
    with places.restored():
        try:
            yield
        finally:
            generators.restore()
            for tensor, data in memory:
                if geometry(tensor) != geometry(data):
                    tensor.data = data


def plain_steps(
    state: RunState, backward: Callable[[RunState, int], Tensor], lr_factors: np.ndarray
) -> float:
    """With the user's own optimisers and hook. Returns the last loss."""
    with PlainStep(state, lambda draw: backward(state, draw)) as step:
        for factor in lr_factors.tolist():
            if not math.isfinite(loss := step(factor)):
                break
            state.step += 1
            state.after_update()
    return loss


@np.errstate(all="ignore")
def difference(
    places: Places, before: Kept, ours: Kept, plain: Kept, tolerance: float, shaken: Kept | None = None
) -> str:
    """Names what differs, or nothing. `shaken` is the plain result from weights that differ by rounding."""
    if plain.stray:
        return f"`{plain.stray}`"
    for cell, found, expected in zip(places.cells, ours.numbers, plain.numbers, strict=True):
        if not math.isclose(found, expected, rel_tol=1e-5):
            return f"`{places.name_of(cell) if isinstance(cell, Slot) else places.reach.name_of(cell)}`"
    versions = zip(before.tensors, ours.tensors, plain.tensors, (shaken or plain).tensors, strict=True)
    for place, (start, found, expected, moved) in enumerate(versions):
        floor = tolerance * finite_norm(expected - start)
        if not close(found, expected, ROUNDING, floor, moved):
            known = place < len(places.tensors)
            return f"`{places.reach.name_of(places.tensors[place])}`" if known else "the optimiser's state"
    return ""
