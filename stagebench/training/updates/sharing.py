"""State that an update must not change behind the back of a loss, or of another run."""

from typing import Any

from torch import Tensor

from stagebench.training.guard.access import CLASS, GLOBALS
from stagebench.training.guard.reach import Foreseen
from stagebench.training.guard.snapshot import Snapshot, storage_of
from stagebench.training.updates.attempt import Attempt
from stagebench.training.updates.places import CLOCKS, Places
from stagebench_kernels.errors import Unsupported


def _written(places: Places, found: Attempt) -> dict[int, Tensor]:
    """By storage."""
    cells = [places.cells[cell - CLOCKS] for cell, _ in found.formula.writes]
    tensors = [places.tensors[place] for place in found.tape.written]
    return {storage_of(each): each for each in (*tensors, *cells) if isinstance(each, Tensor)}


def require_unread(places: Places, found: Attempt, loss: Snapshot) -> None:
    """An engine gives the loss the model's own tensors as they change, and no others."""
    written = _written(places, found)
    for array in loss.reach.arrays:
        if isinstance(array, Tensor) and storage_of(array) in written and not loss.owns(array):
            raise Unsupported(f"it changes `{loss.reach.name_of(array)}`, which the loss can read")


class Common:
    """What the user's functions can name before any run has started."""

    def __init__(self, *functions: Any) -> None:
        self._reach = reach = Foreseen(functions)
        self._ids = {*reach.position, *map(id, reach.empty)}

    def require_unchanged(self, places: Places, found: Attempt) -> None:
        """Runs that take turns would lose each other's changes."""
        reach = places.reach
        names = [reach.name_of(each) for each in _written(places, found).values() if id(each) in self._ids]
        for slot in places.slots:
            holder = reach.holders[slot.holder]
            if holder.access in (GLOBALS, CLASS) or id(holder.owner) in self._ids:
                names.append(places.name_of(slot))
        if names:
            raise Unsupported(f"it changes `{names[0]}`, which the runs share")
