"""Decides from their Python state whether two runs take the same step."""

import hashlib
import types
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from stagebench.training.guard.access import PLAIN, signed
from stagebench.training.guard.reach import Reach, is_library_class
from stagebench.training.guard.snapshot import Snapshot
from stagebench.training.guard.sweep import Holder
from stagebench.training.state import RunState
from stagebench_kernels.attention.pattern import Pattern

_LARGEST_HASHED = 1 << 20


@dataclass(frozen=True)
class _Identity:
    address: int
    value: Any = field(compare=False)  # or a later run's object could take its address


def outline(state: RunState, snapshot: Snapshot) -> Hashable:
    """Equal for runs that differ at most in the contents of their tensors and patterns."""
    columns = [(column.shape[1:], column.dtype) for column in state.data]
    batches = state.order.rows, state.order.batch_size
    return outline_of(snapshot.reach), tuple(columns), tuple(state.loss.keywords), batches


def outline_of(reach: Reach) -> Hashable:
    position = reach.position
    holders = [
        (_keys(holder, position), tuple([_token(value, position) for value in holder.values]))
        for holder in reach.holders
    ]
    described = {id(holder.owner) for holder in reach.holders}
    return tuple(holders), tuple([_kind(value, id(value) in described) for value in reach.objects])


def constants(snapshot: Snapshot) -> Hashable:
    """Equal for runs of one outline that differ only in parameters, buffers and their modules' patterns."""
    modules = {id(module) for module in snapshot.modules}
    patterns = [
        value
        for holder in snapshot.reach.holders
        if id(holder.owner) not in modules
        for value in holder.values
        if type(value) is Pattern
    ]
    return (*patterns, *(digest(array) for array in snapshot.reach.arrays if not snapshot.owns(array)))


def _keys(holder: Holder, position: dict[int, int]) -> Hashable:
    if not holder.keys or type(holder.keys[0]) is str:
        return holder.keys
    # A module's hooks are keyed by a serial number, which says nothing about them.
    numbered = all(type(key) is int for key in holder.keys) and all(map(callable, holder.values))
    if numbered and type(holder.target) is OrderedDict:
        return ()
    # An optimiser's state is keyed by the run's own parameters.
    return tuple([(Reach, position[id(key)]) if id(key) in position else key for key in holder.keys])


def _token(value: Any, position: dict[int, int]) -> Hashable:
    kind: type = type(value)
    return (kind, signed(value)) if kind in PLAIN else position.get(id(value), kind.__qualname__)


def _kind(value: Any, described: bool) -> Hashable:
    cls: Any = type(value)
    if issubclass(cls, torch.Tensor):
        if not described:  # it is lazy
            return None
        return value.shape, value.dtype, value.requires_grad, value.layout is torch.strided and value.stride()
    if issubclass(cls, np.ndarray):
        return value.shape, value.dtype, value.strides
    if issubclass(cls, Pattern):
        return value.shape, value.pair_count
    if cls is types.FunctionType:
        return value.__code__
    if issubclass(cls, types.BuiltinMethodType | types.MethodWrapperType):
        return value.__name__
    # A class made inside make_model is new for each run, and its contents describe it.
    if type.__subclasscheck__(type, cls) and not is_library_class(value):
        return value.__qualname__
    if issubclass(cls, (int, float, complex, str, bytes)):  # its value is none of its attributes
        return cls.__qualname__, signed(value)
    if described:
        return cls if is_library_class(cls) else cls.__qualname__
    return value if is_library_class(cls) and issubclass(cls, Hashable) else _Identity(id(value), value)


def digest(array: Any) -> Hashable:
    if isinstance(array, np.ndarray):
        return id(array) if array.nbytes > _LARGEST_HASHED else hashlib.sha1(array.tobytes()).digest()
    if array.layout is not torch.strided or array.nbytes > _LARGEST_HASHED:
        return id(array)
    return digest(array.detach().cpu().flatten().clone().view(torch.uint8).numpy())
