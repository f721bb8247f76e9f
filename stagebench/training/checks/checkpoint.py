"""A copy of the numbers that an engine's steps change, to go back to."""

from typing import Self

from stagebench.training.guard.values import Saved
from stagebench.training.process import torch_generators
from stagebench.training.run import RunState, registered


class Checkpoint:
    """A `with` block ends by going back."""

    def __init__(self, state: RunState) -> None:
        self.step, self._state = state.step, state
        self._counts = [(slot, slot.count) for slot in state.slots.values()]
        moments = [moment for slot in state.slots.values() for moment in (slot.first, slot.second)]
        self._places = places = state.update and state.update.places
        self._cells = places and places.read()
        self._values = Saved(
            [*registered(state.model), *moments, *(places.tensors[places.owned :] if places else ())]
        )
        self._computed = [(table, name, table[name]) for table, name in state.computed if name in table]
        self._generators = [(each, each.get_state()) for each in torch_generators(state.device)]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.restore()

    def restore(self) -> None:
        self._state.step = self.step
        self._values.restore()
        for slot, count in self._counts:
            slot.count = count
        if self._places:
            self._places.write(self._cells)
        for table, name, tensor in self._computed:
            table[name] = tensor
        for generator, saved in self._generators:
            generator.set_state(saved)
