"""The vmap and native engines run a step's Python once, not every time. This checks that nothing is lost."""

import operator
import pickle
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.modules import module as torch_module

from stagebench.training import streams
from stagebench.training.reach import PLAIN, Holder, Reach
from stagebench.training.state import RunState
from stagebench_kernels.source import LIBRARY, describe_line, origin

# Writes through `.data` or NumPy leave no trace but the values, which are compared up to this size.
_SMALL = 1 << 16


class _Array(NamedTuple):
    array: Any
    marks: tuple[Any, ...]
    values: Any  # a copy, or None
    alias: Any  # the tensor's memory, in case `.data` is assigned to


class Snapshot:
    """The Python state that a run's step can reach, as it is now.

    The values of parameters and buffers are not state in this sense: engines update them.
    """

    def __init__(self, state: RunState) -> None:
        hooks = (torch_module._global_forward_pre_hooks, torch_module._global_forward_hooks)
        self.reach = Reach((state.model, state.loss.function, *state.loss.keywords.values(), *hooks))
        self.modules = modules = list(state.model.modules())
        self.parameters = _registered(module._parameters for module in modules)
        self.buffers = _registered(module._buffers for module in modules)
        self._arrays = [self._record(array) for array in self.reach.arrays]
        self._generators = [(generator, _generator_state(generator)) for generator in self.reach.generators]

    def owns(self, array: Any) -> bool:
        return id(array) in self.parameters or id(array) in self.buffers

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
        for holder in reach.holders:
            if holder.access.write and (keys := _changed_keys(holder)):
                return reach.name_in(holder, keys[0])
        if any(reach.empty):
            return reach.name_of(next(filter(None, reach.empty)))
        for record in self._arrays:
            if record.marks != self._marks(record.array) or not _holds(record.array, record.values):
                return reach.name_of(record.array)
        for generator, saved in self._generators:
            if pickle.dumps(_generator_state(generator)) != pickle.dumps(saved):
                return reach.name_of(generator)
        return ""

    def restore(self) -> None:
        for holder in self.reach.holders:
            if holder.access.write and _changed_keys(holder):
                holder.access.write(holder.target, holder.contents)
        for container in self.reach.empty:
            container.clear()
        for index, record in enumerate(self._arrays):
            array = record.array
            if isinstance(array, Tensor) and record.marks != self._marks(array):
                array.data = record.alias
                if array.requires_grad != record.marks[1]:
                    array.requires_grad_() if record.marks[1] else array.detach_()
            if not _holds(array, record.values):
                (array.data if isinstance(array, Tensor) else array)[...] = record.values
            self._arrays[index] = record._replace(marks=self._marks(array))
        for generator, saved in self._generators:
            _set_generator_state(generator, saved)

    def _record(self, array: Any) -> _Array:
        if isinstance(array, np.ndarray):
            small = array.size <= _SMALL and array.flags.writeable
            return _Array(array, (), array.copy() if small else None, None)
        small = not self.owns(array) and array.numel() <= _SMALL and array.layout is torch.strided
        return _Array(array, self._marks(array), array.detach().clone() if small else None, array.data)

    def _marks(self, array: Any) -> tuple[Any, ...]:
        if isinstance(array, np.ndarray):
            return ()
        address = array.data_ptr() if array.layout is torch.strided else 0
        version = 0 if self.owns(array) or array.is_inference() else array._version
        return address, array.requires_grad, version


class Trial:
    """A step that must leave no trace. `effect` says what it did to the Python state; `undo` takes it back.

    With `values`, the contents of all tensors are saved too, for a step that really computes.
    """

    def __init__(self, snapshot: Snapshot, device: torch.device, values: bool = False) -> None:
        self.snapshot = snapshot
        self._random = streams.capture(device)
        tensors = [array for array in snapshot.reach.arrays if values and isinstance(array, Tensor)]
        self._values = [(t, t.detach().clone()) for t in tensors if t.layout is torch.strided]

    def effect(self) -> str:
        if name := self.snapshot.change():
            return f"the step changes the Python state `{name}`"
        if random.getstate() != self._random.python:
            return "the step draws from Python's `random`"
        if streams.numpy_state() != self._random.numpy:
            return "the step draws from `numpy.random`"
        for tensor, saved in self._values:
            if id(tensor) not in self.snapshot.buffers and not _holds(tensor, saved):
                return f"the step writes to `{self.snapshot.reach.name_of(tensor)}`"
        return ""

    def undo(self) -> None:
        self.snapshot.restore()
        self._random.restore()
        for tensor, saved in self._values:
            if not _holds(tensor, saved):
                tensor.data.copy_(saved)

    def locate(self, step: Callable[[], Any]) -> str:
        """Repeats the step line by line, and returns the user's line that has the effect."""
        found = latest = ""

        def trace(frame: FrameType, event: str, argument: Any) -> Any:
            nonlocal found, latest
            if found or origin(frame.f_code.co_filename) == LIBRARY:
                return None
            with torch._C.DisableTorchFunction():
                found = latest if latest and self.effect() else ""
            caller = frame.f_back if event == "return" else frame
            while caller is not None and origin(caller.f_code.co_filename) == LIBRARY:
                caller = caller.f_back
            if event != "call" and caller is not None:
                latest = describe_line(caller.f_code.co_filename, caller.f_lineno)
            return trace

        self.undo()
        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            step()
        finally:
            sys.settrace(previous)
        return found


@contextmanager
def undone(snapshot: Snapshot, device: torch.device) -> Iterator[Trial]:
    """Whatever the block does to the run, its tensors included, is taken back."""
    trial = Trial(snapshot, device, values=True)
    try:
        yield trial
    finally:
        trial.undo()


def _registered(tables: Iterator[dict[str, Any]]) -> dict[int, Tensor]:
    return {id(tensor): tensor for table in tables for tensor in table.values() if tensor is not None}


def _changed_keys(holder: Holder) -> list[Any]:
    before, now = holder.contents, holder.access.read(holder.target)
    if before.keys() != now.keys():
        return list(before.keys() ^ now.keys())
    if all(map(operator.is_, before.values(), now.values())):
        return []
    return [key for key, value in before.items() if not _same(value, now[key])]


def _same(before: Any, now: Any) -> bool:
    return before is now or (type(before) is type(now) and type(now) in PLAIN and before == now)


def _holds(array: Any, values: Any) -> bool:
    if values is None:
        return True
    if isinstance(array, np.ndarray):
        return array.tobytes() == values.tobytes()
    if array.shape != values.shape:
        return False
    return torch.equal(array, values) or bool(((array == values) | (array.isnan() & values.isnan())).all())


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
