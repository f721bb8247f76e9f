"""A log of the PyTorch calls that a step makes. Runs whose logs are equal compute the same thing."""

import functools
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from sys import getprofile, setprofile
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, is_grad_enabled, nn
from torch._C import _is_any_autocast_enabled
from torch.autograd import grad
from torch.overrides import TorchFunctionMode

from stagebench.training.guard.values import geometry, is_comparable, saved, storage_of
from stagebench.training.guard.watch import Watch
from stagebench.user_code import LIBRARY, origin
from stagebench_kernels.attention.pattern import Pattern
from stagebench_kernels.compiler.trace.checks import is_condition
from stagebench_kernels.modes import body_of, keywords_of

_EXACT = {int, bool, str, type(None), type(...), torch.dtype, torch.device, torch.layout, torch.memory_format}
_GRAD = body_of(grad)


@dataclass(frozen=True)
class _Identity:
    address: int
    value: Any = field(compare=False)  # or a later run's object could take its address


class CallLog(TorchFunctionMode):
    """An input or a result goes by its number, and any other argument by its value.

    The values of tensors and patterns go into `constants`, so that `calls` can be equal without them.
    """

    def __init__(self, watch: Watch, inputs: Sequence[Any]) -> None:
        """`inputs` are the model's own tensors and patterns.

        The watch's snapshot gets the values of any other tensor from before the step that a call takes.
        """
        super().__init__()
        self.calls: list[Hashable] = []
        self.constants: list[Any] = []
        self.answers: list[int] = []  # what Python's conditions on tensors came to
        self._watch, self._inputs = watch, len(inputs)
        self._numbered: list[Any] = []
        self._numbers: dict[int, int] = {}  # by id
        self._storages: dict[int, int] = {}  # for each storage, the number of the first tensor on it
        self._indexed = 0  # how many of `_numbered` are in `_storages`, which is filled on demand
        self._has_strangers = False  # whether the latest call took an object that may run the user's code
        self._outside: set[int] = set()  # the storages of constants
        self.number(inputs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        profile = getprofile()
        setprofile(None)  # the watch would double the time of all this, and of PyTorch's own Python
        try:
            kwargs, self._has_strangers = keywords_of(func, kwargs), False
            modes = is_grad_enabled(), _is_any_autocast_enabled()
            self.calls.append((func, modes, self._token(args), self._token(kwargs) if kwargs else ()))
            if self._has_strangers or not _is_self_contained(func):
                setprofile(profile)
            if func is grad:  # a custom backward makes calls of its own
                with self:
                    result = _GRAD(*args, **kwargs)
            else:
                result = func(*args, **kwargs)
            if type(result) in (bool, int) and is_condition(func, args):
                self.answers.append(result)
            self.number(result if isinstance(result, (tuple, list)) else (result,), only=Tensor)
            return result
        finally:
            setprofile(profile)

    def number(self, values: Iterable[Any], only: Any = object) -> None:
        for each in values:
            if isinstance(each, only):
                self._numbers[id(each)] = len(self._numbered)
                self._numbered.append(each)

    def has_taken(self, tensor: Tensor) -> bool:
        return id(tensor) in self._numbers

    def note(self, value: Any) -> None:
        """Logs a value that goes into no call, such as the loss."""
        with torch._C.DisableTorchFunction():
            self.calls.append(self._token(value))

    def _token(self, value: Any) -> Hashable:
        if (number := self._numbers.get(id(value))) is not None:
            return number
        kind: Any = type(value)
        if kind in _EXACT:
            return kind, value
        if kind is float or kind is complex:  # as text, since NaN is not itself, and 0.0 is -0.0
            return repr(value)
        if issubclass(kind, (tuple, list)):
            return kind is list, *map(self._token, value)
        if kind is dict or kind is slice:
            parts = value.items() if kind is dict else (value.start, value.stop, value.step)
            return kind, *map(self._token, parts)
        if (kind is Tensor or kind is nn.Parameter) and is_comparable(value):
            return self._unknown(value)
        if kind is Pattern:
            self.constants.append(value)
            return value.shape, value.pair_count
        if issubclass(kind, np.ndarray | np.generic) and value.dtype != object:
            self.constants.append(value.tobytes())
            return kind, value.dtype, value.shape
        self._has_strangers = True
        return _Identity(id(value), value)

    def _unknown(self, tensor: Tensor) -> Hashable:
        """A constant; or an alias that was made without a call, as a custom Function or a transform does."""
        for number, each in enumerate(self._numbered[self._indexed :], self._indexed):
            if isinstance(each, Tensor):
                self._storages.setdefault(storage_of(torch.func.debug_unwrap(each)), number)
        plain, self._indexed = torch.func.debug_unwrap(tensor), len(self._numbered)
        storage, snapshot = storage_of(plain), self._watch.snapshot
        is_state = storage in snapshot.storages and self._storages.get(storage, self._inputs) >= self._inputs
        if is_state or storage in self._outside or storage not in self._storages:
            self._outside.add(storage)
            self.constants.append(snapshot.keep_values(plain) if is_state else saved(plain))
            self._watch.check()
        self.number([tensor])
        alias = storage in self._storages and (self._storages[storage], *geometry(plain)[1:])
        return alias, tensor.shape, tensor.dtype, tensor.device, tensor.requires_grad


@functools.lru_cache(maxsize=4096)
def _is_self_contained(function: Any) -> bool:
    """Whether it runs none of the user's Python, as a backward pass or a custom operator may."""
    if type(function) is FunctionType:
        differentiates = function.__name__ in ("grad", "backward")
        return origin(function.__code__.co_filename) == LIBRARY and not differentiates
    return not isinstance(function, torch._ops.OperatorBase | torch._ops.OpOverloadPacket)
