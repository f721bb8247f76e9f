"""The Python state of a step at one moment: whether it has changed since, and how to put it back."""

import operator
import pickle
import random
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.modules import module as torch_module

from stagebench.training.guard.access import ABSENT, PLAIN
from stagebench.training.guard.code import Seen
from stagebench.training.guard.reach import Reach
from stagebench.training.guard.sweep import Holder
from stagebench.training.state import RunState

# Writes through `.data` or NumPy leave no trace but the values, which are compared up to this size.
SMALL = 1 << 16


class _Array(NamedTuple):
    array: Any
    marks: tuple[Any, ...]
    values: Any  # a copy, or None
    alias: Any  # the tensor's memory, in case `.data` is assigned to
    raw: tuple[bytes, np.ndarray] | None = None  # the values again, and that memory, for a quick comparison

    def is_unchanged(self) -> bool:
        if self.marks != _marks(self.array, self.marks[-1] is not None):
            return False
        # `startswith` compares with an array's memory, where `==` would need a copy of it.
        return bool(self.raw and self.raw[0].startswith(self.raw[1].data)) or holds(self.array, self.values)


class Snapshot:
    """The values of parameters and buffers are not state in this sense: engines update them."""

    def __init__(self, state: RunState, seen: Seen, further: Iterable[Any] = ()) -> None:
        hooks = (torch_module._global_forward_pre_hooks, torch_module._global_forward_hooks)
        roots = (state.model, state.loss.function, *state.loss.keywords.values(), *hooks, *further)
        self.reach = Reach(roots, seen)
        self.modules = modules = list(state.model.modules())
        self.parameters = _registered(module._parameters for module in modules)
        self.buffers = _registered(module._buffers for module in modules)
        self._storages = set(map(storage_of, (*self.parameters.values(), *self.buffers.values())))
        self._arrays: list[_Array] = []
        self._generators: list[tuple[Any, Any]] = []
        self.catch_up()

    def catch_up(self) -> None:
        """Takes in the arrays and generators that have been reached since."""
        self._arrays += map(self._record, self.reach.arrays[len(self._arrays) :])
        generators = self.reach.generators[len(self._generators) :]
        self._generators += [(generator, _generator_state(generator)) for generator in generators]

    def owns(self, array: Any) -> bool:
        """Whether it is a parameter or a buffer, or a view of one."""
        if id(array) in self.parameters or id(array) in self.buffers:
            return True
        return isinstance(array, Tensor) and storage_of(array) in self._storages

    def unwatched(self, sources: list[tuple[Tensor, Tensor]]) -> list[tuple[Tensor, Tensor]]:
        """Those whose values `change` does not compare, large ones from outside the model aside."""
        reached = self.reach.position
        return [x for x in sources if self.owns(x[0]) or (id(x[0]) not in reached and x[0].numel() <= SMALL)]

    def array_on_weights(self) -> str:
        """The name of a NumPy array through which the step could read the changing weights, or nothing."""
        for array in self.reach.arrays:
            if isinstance(array, np.ndarray):
                for tensor in (*self.parameters.values(), *self.buffers.values()):
                    strided = tensor.layout is torch.strided
                    if strided and 0 <= array.ctypes.data - tensor.data_ptr() < tensor.nbytes:
                        return self.reach.name_of(array)
        return ""

    def change(self) -> str:
        """The name of something that has changed, or nothing."""
        reach = self.reach
        for holder in map(reach.holders.__getitem__, reach.touched()):
            if keys := _changed_keys(holder):
                return reach.name_in(holder, keys[0])
        if any(reach.empty):
            return reach.name_of(next(filter(None, reach.empty)))
        for record in self._arrays:
            if not record.is_unchanged():
                return reach.name_of(record.array)
        for generator, saved in self._generators:
            if pickle.dumps(_generator_state(generator)) != pickle.dumps(saved):
                return reach.name_of(generator)
        return ""

    def restore(self) -> None:
        self.reach.restore()
        for index, record in enumerate(self._arrays):
            array, versioned = record.array, record.marks[-1] is not None
            if record.marks != _marks(array, versioned):
                array.data = record.alias
                if array.requires_grad != record.marks[1]:
                    array.requires_grad_() if record.marks[1] else array.detach_()
            if not holds(array, record.values):
                (array.data if isinstance(array, Tensor) else array)[...] = record.values
            self._arrays[index] = record._replace(marks=_marks(array, versioned))
        for generator, saved in self._generators:
            _set_generator_state(generator, saved)

    def _record(self, array: Any) -> _Array:
        if isinstance(array, np.ndarray):
            small = array.size <= SMALL and array.flags.writeable
            return _Array(array, (None,), array.copy() if small else None, None)
        owned = self.owns(array)
        small = not owned and array.numel() <= SMALL and array.layout is torch.strided
        marks = _marks(array, not owned and not array.is_inference())
        if not small:
            return _Array(array, marks, None, array.data)
        plain = type(array) is Tensor and array.is_cpu and array.dtype in (torch.float32, torch.int64)
        memory = array.numpy(force=True) if plain and array.is_contiguous() and not array.is_neg() else None
        raw = None if memory is None else (memory.tobytes(), memory)
        return _Array(array, marks, array.detach().clone(), array.data, raw)


def storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata if tensor.layout is torch.strided else id(tensor)


def geometry(tensor: Tensor) -> tuple[Any, ...]:
    if tensor.layout is not torch.strided:
        return (id(tensor),)
    return storage_of(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def memory_of(tensors: Iterable[Tensor]) -> Hashable:
    """Equal for two runs' tensors that are laid out alike, and share memory alike."""
    storages: dict[int, int] = {}
    return tuple([(storages.setdefault(at, len(storages)), *rest) for at, *rest in map(geometry, tensors)])


def holds(array: Any, values: Any) -> bool:
    if values is None:
        return True
    if isinstance(array, np.ndarray):
        return array.tobytes() == values.tobytes()
    if array.shape != values.shape:
        return False
    return torch.equal(array, values) or bool(((array == values) | (array.isnan() & values.isnan())).all())


def _marks(array: Any, versioned: bool) -> tuple[Any, ...]:
    if isinstance(array, np.ndarray):
        return (None,)
    address = array.data_ptr() if array.layout is torch.strided else 0
    return address, array.requires_grad, array._version if versioned else None


def _registered(tables: Iterable[dict[str, Any]]) -> dict[int, Tensor]:
    return {id(tensor): tensor for table in tables for tensor in table.values() if tensor is not None}


def _changed_keys(holder: Holder) -> list[Any]:
    """Another order is a change too."""
    keys, values = holder.access.read(holder.target)
    if len(values) == len(holder.values) and keys == holder.keys:
        if all(map(operator.is_, holder.values, values)):
            return []
        triples = zip(keys or range(len(values)), holder.values, values, strict=True)
        return [key for key, before, now in triples if not is_same(before, now)]
    before, now = (dict(zip(*pair, strict=False)) for pair in ((holder.keys, holder.values), (keys, values)))
    return [key for key in before | now if not is_same(before.get(key, ABSENT), now.get(key, ABSENT))] or [
        "…"
    ]


def is_same(before: Any, now: Any) -> bool:
    return before is now or (type(before) is type(now) and type(now) in PLAIN and before == now)


def _generator_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, random.SystemRandom):
        return None
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state(legacy=False)


def _set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif state is not None:
        generator.setstate(state) if isinstance(generator, random.Random) else generator.set_state(state)
