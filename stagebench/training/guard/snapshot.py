"""Python state at one moment: whether it has changed since, and how to put it back."""

import itertools
import math
import operator
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stagebench.training.guard import objects
from stagebench.training.guard.objects import ABSENT, PLAIN, Contents
from stagebench.training.guard.reach import BOOKKEEPING, Holder, Reach
from stagebench.training.guard.values import Saved, saved, size_of, storage_of
from stagebench.user_code import LIBRARY, origin

MOST_BYTES = 1 << 28  # that are compared whenever other code has run. A GPU compares sixteen times as many

_flat = itertools.chain.from_iterable


class Difference(NamedTuple):
    holder: int
    position: int | None  # None if the holder has other keys, or another length
    value: Any  # the new one; or all its keys


class Tripwire:
    """Stands for a hidden attribute while a step is watched. `watch` gives it methods."""

    __slots__ = ("value",)


class Snapshot(Reach):
    """An array's values count as state, and so do those of the tensors that are given to `keep_values`."""

    def __init__(
        self,
        roots: Iterable[Any],
        foresees: bool = False,
        all_values: bool = False,
        most_bytes: int = MOST_BYTES,
    ) -> None:
        """With `all_values`, the values of every tensor that is reached count as state too."""
        self.storages: set[int] = set()  # of all its tensors
        self.value_bytes = 0
        self.computed: Sequence[tuple[dict[str, Any], str]] = ()  # where another tensor is no change
        self._all_values, self._most_bytes = all_values, most_bytes
        self._marks: list[tuple[Tensor, Any]] = []  # for each tensor: its memory, and `_marks_of` it
        self._values: dict[int, tuple[Any, Saved]] = {}  # by id
        self._arrays_kept = 0
        self._sweep = _Sweep([])
        super().__init__(roots, foresees)

    def add(self, values: Iterable[Any]) -> None:
        super().add(values)
        tensors, arrays = self.tensors[len(self._marks) :], self.arrays[self._arrays_kept :]
        if tensors or arrays:
            with torch._C.DisableTorchFunction():
                self._marks += [(tensor.data, _marks_of(tensor)) for tensor in tensors]
                self.storages.update(map(storage_of, tensors))
                for each in (*arrays, *tensors) if self._all_values else arrays:
                    self.keep_values(each)
            self._arrays_kept = len(self.arrays)

    def keep_values(self, values: Any) -> Saved | None:
        """None if the snapshot would be too large."""
        if id(values) in self._values:
            return self._values[id(values)][1]
        self.value_bytes += size_of(values) // (16 if getattr(values, "is_cuda", False) else 1)
        if self.value_bytes > self._most_bytes:
            self.opaque = f"`{self.name_of_values(values)}`, which is too large to compare"
            return None
        return self._values.setdefault(id(values), (values, saved(values)))[1]

    def constants(self) -> list[Tensor]:
        return [values for values, _ in self._values.values() if isinstance(values, Tensor)]

    def change(self) -> str:
        """The name of something that has changed, or nothing."""
        for difference in self.differences():
            return self.name_at(difference)
        return self.other_change() or self.moved_tensor()

    def differences(self) -> Iterator[Difference]:
        """In the contents of the holders."""
        for index in self._touched():
            holder = self.holders[index]
            yield from self.compare(index, holder.access.read(holder.target))

    def compare(self, index: int, contents: Contents) -> Iterator[Difference]:
        """Another order is a difference too."""
        holder, (keys, values) = self.holders[index], contents
        if holder.access is objects.CLASS:
            now, before = dict(zip(keys, values, strict=True)), dict(zip(*holder[3:], strict=True))
            now = {key: before.get(key, ABSENT) if _is_bookkeeping(key, x) else x for key, x in now.items()}
            keys = tuple([key for key in now if now[key] is not ABSENT])
            values = tuple(map(now.get, keys))
        if len(values) != len(holder.values) or not is_same(holder.keys, keys):
            yield Difference(index, None, keys)
            return
        for position, (old, new) in enumerate(zip(holder.values, values, strict=True)):
            if old is not new and not is_same(old, new) and not self._is_computed(holder, position, new):
                yield Difference(index, position, new)

    def other_change(self) -> str:
        """Names a container that is no longer empty, or something whose values have changed."""
        if any(self.empty):
            return self.name_of(next(filter(None, self.empty)))
        return next((self.name_of_values(x) for x, copy in self._values.values() if not copy.holds()), "")

    def moved_tensor(self) -> str:
        """Names one with other memory, another shape or another part in autograd."""
        pairs = zip(self.tensors, self._marks, strict=True)
        return next((self.name_of(tensor) for tensor, (_, marks) in pairs if _marks_of(tensor) != marks), "")

    def restore(self) -> None:
        """Puts all back. In reverse, so an object that has two holders ends with its earlier contents."""
        for holder in map(self.holders.__getitem__, reversed(self._touched())):
            if holder.access.write:
                holder.access.write(holder.target, (holder.keys, holder.values))
        for container in filter(None, self.empty):
            container.clear()
        for tensor, (memory, marks) in zip(self.tensors, self._marks, strict=True):
            if _marks_of(tensor) != marks:
                tensor.data = memory
                if tensor.requires_grad != marks[0]:
                    tensor.requires_grad_() if marks[0] else tensor.detach_()
        for _, copy in reversed(self._values.values()):
            copy.restore()

    def array_on(self, tensors: Iterable[Tensor]) -> str:
        """The name of a NumPy array through which Python could read these tensors unseen, or nothing."""
        for tensor in tensors if self.arrays else ():
            if tensor.layout is torch.strided:
                for array in self.arrays:
                    low, high = np.lib.array_utils.byte_bounds(array)
                    if low < tensor.data_ptr() + tensor.nbytes and tensor.data_ptr() < high:
                        return self.name_of(array)
        return ""

    def name_at(self, difference: Difference) -> str:
        holder = self.holders[difference.holder]
        if difference.position is not None:
            return self.name_in(
                holder, holder.keys[difference.position] if holder.keys else difference.position
            )
        names = [key for key in (*difference.value, *holder.keys) if type(key) is str]
        odd = [name for name in names if names.count(name) == 1]
        return self.name_in(holder, odd[0]) if odd else self.name_of(holder.owner)

    def name_of_values(self, values: Any) -> str:
        """A view goes by the name of the tensor that it is of."""
        storage = storage_of(values) if isinstance(values, Tensor) else None
        return self.name_of(next((each for each in self.tensors if storage_of(each) == storage), values))

    def _is_computed(self, holder: Holder, position: int, new: Any) -> bool:
        places = (holder.keys[position] == name for table, name in self.computed if table is holder.target)
        return issubclass(type(new), Tensor) and any(places)

    def _touched(self) -> list[int]:
        if self._sweep.size != len(self.holders):
            self._sweep = _Sweep(self.holders)
        return self._sweep.touched()


class _Sweep:
    """Finds the few holders that no longer hold the very same objects, in a few passes of C over them all."""

    def __init__(self, holders: list[Holder]) -> None:
        self.size = len(holders)
        self._writable = [(index, each) for index, each in enumerate(holders) if each.access.write]
        dicts = [pair for pair in self._writable if pair[1].access in (objects.MAPPING, objects.CLASS)]
        named = [pair for pair in self._writable if pair[1].access is objects.GLOBALS]
        swept = {index for index, _ in dicts + named}
        self._others = [pair for pair in self._writable if pair[0] not in swept]
        self._dicts = [
            x.target if x.access is objects.MAPPING else objects.table_of(x.target) for _, x in dicts
        ]
        self._lengths = [len(each.keys) for _, each in dicts]
        self._scopes = [each.target[0] for _, each in named for _ in each.keys]
        self._names = [name for _, each in named for name in each.keys]
        self._noted = [
            *_flat(each.keys for _, each in dicts),
            *_flat(each.values for _, each in dicts + named),
        ]
        self._owners = [index for index, each in dicts + dicts + named for _ in each.keys]

    def touched(self) -> list[int]:
        if list(map(dict.__len__, self._dicts)) != self._lengths:
            return [index for index, each in self._writable if not _is_untouched(each)]
        now = itertools.chain(
            _flat(map(dict.keys, self._dicts)),
            _flat(map(dict.values, self._dicts)),
            map(dict.get, self._scopes, self._names, itertools.repeat(ABSENT)),
        )
        found = set(itertools.compress(self._owners, map(operator.is_not, now, self._noted)))
        return sorted(found.union([index for index, each in self._others if not _is_untouched(each)]))


def is_same(old: Any, new: Any) -> bool:
    """The same object, or one that no code could tell from it but by `is`."""
    kind = type(new)
    if old is new or (kind is Tripwire and old is Tripwire.value.__get__(new)):  # type: ignore[attr-defined]
        return True
    if kind is not type(old):
        return False
    if kind is tuple or kind is torch.Size:
        return len(old) == len(new) and all(map(is_same, old, new))
    return (
        kind in PLAIN and old == new and (kind is not float or math.copysign(1, old) == math.copysign(1, new))
    )


def _is_untouched(holder: Holder) -> bool:
    keys, values = holder.access.read(holder.target)
    return len(values) == len(holder.values) and all(
        map(operator.is_, keys + values, holder.keys + holder.values)
    )


def _is_bookkeeping(name: str, value: Any) -> bool:
    """PyTorch wraps an optimiser's `step` when the class is first used."""
    is_wrapper = name == "step" and type(value) is types.FunctionType and "hooked" in vars(value)
    return name in BOOKKEEPING or (is_wrapper and origin(value.__code__.co_filename) == LIBRARY)


def _marks_of(tensor: Tensor) -> tuple[Any, ...]:
    hooked = bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)
    if tensor.layout is not torch.strided:
        return tensor.requires_grad, hooked
    return tensor.requires_grad, hooked, tensor.data_ptr(), tensor.shape, tensor.stride()
