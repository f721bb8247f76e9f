"""A copy of the numbers that an engine's steps change, to go back to. A `with` block ends by going back."""

from typing import Self

import torch
from torch import Tensor

from stagebench.training.state import BuiltinOptimizer, RunState
from stagebench.training.streams import torch_generators


class Checkpoint:
    def __init__(self, state: RunState, weights_and_buffers: list[Tensor]) -> None:
        self.step = state.step
        self._state = state
        self._slots = (
            list(state.optimizer.slots.values()) if isinstance(state.optimizer, BuiltinOptimizer) else []
        )
        self._counts = [slot.count for slot in self._slots]
        moments = [moment for slot in self._slots for moment in (slot.first, slot.second)]
        self._places = places = state.update and state.update.places
        self._cells = places and places.read()
        moments += places.tensors[places.owned :] if places else []
        self._tensors = [
            tensor for tensor in (*weights_and_buffers, *moments) if tensor.layout is torch.strided
        ]
        # NumPy keeps the GIL, which a PyTorch operator gives away and may wait long to get back.
        self._values = [
            each.numpy(force=True).copy()
            if each.is_cpu and each.dtype is torch.float32
            else each.detach().clone()
            for each in self._tensors
        ]
        self._generators = [
            (generator, generator.get_state()) for generator in torch_generators(state.device)
        ]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.restore()

    def restore(self) -> None:
        self._state.step = self.step
        for tensor, values in zip(self._tensors, self._values, strict=True):
            if not torch.equal(tensor, saved := torch.as_tensor(values)):
                tensor.data.copy_(saved)
        for slot, count in zip(self._slots, self._counts, strict=True):
            slot.count = count
        if self._places:
            self._places.write(self._cells)
        for generator, saved in self._generators:
            generator.set_state(saved)
