"""Copies of the values of tensors and arrays. Only a copy shows a write through `.data` or NumPy."""

import hashlib
import weakref
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stagebench_kernels.compiler.trace.sparse_tensors import dense_parts

_SMALL = 1 << 20  # bytes
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}


class Saved:
    """Tensors of one type lie end to end, so that a GPU is asked once about them all."""

    def __init__(self, tensors: Iterable[Tensor], array: np.ndarray | None = None) -> None:
        groups: dict[Hashable, list[Tensor]] = {}
        for tensor in filter(is_comparable, tensors):
            for part in dense_parts(tensor):
                groups.setdefault((part.dtype, part.device), []).append(part.data)
        self._groups = [(group, _bits(group, copy=True)) for group in groups.values()]
        self._array, self._bytes = array, b"" if array is None else array.tobytes()

    def holds(self) -> bool:
        """Whether all still have the very same bits."""
        same_array = self._array is None or self._array.tobytes() == self._bytes
        return same_array and all(torch.equal(_bits(group), saved) for group, saved in self._groups)

    def changed(self) -> list[tuple[Tensor, Tensor]]:
        """Each tensor whose bits differ, with its old values."""
        found = []
        for group, saved in self._groups:
            if not torch.equal(_bits(group), saved):
                parts = torch._utils._unflatten_dense_tensors(saved.view(group[0].dtype), group)
                pairs = zip(group, parts, strict=True)
                found += [(now, old) for now, old in pairs if not torch.equal(_bits([now]), _bits([old]))]
        return found

    def restore(self) -> None:
        """Writes only what has changed: a constant may be expanded or mapped from a file."""
        for tensor, values in self.changed():
            tensor.copy_(values)
        if self._array is not None and self._array.tobytes() != self._bytes:
            self._array[...] = np.frombuffer(self._bytes, self._array.dtype).reshape(self._array.shape)

    def identity(self) -> Hashable:
        """Equal only for equal values. Large ones are not hashed: `saved` gives them one copy."""
        if sum(saved.nbytes for _, saved in self._groups) > _SMALL:
            return self
        return tuple([hashlib.sha1(saved.cpu().numpy().data).digest() for _, saved in self._groups])


_large: weakref.WeakValueDictionary[Hashable, Saved] = weakref.WeakValueDictionary()


def saved(values: Any) -> Saved:
    """Of one tensor or array. All runs that read a large one share its copy for as long as it holds."""
    is_array = isinstance(values, np.ndarray)
    if size_of(values) <= _SMALL:
        return Saved((), values) if is_array else Saved([values])
    key = (values.ctypes.data, values.shape, values.strides, values.dtype) if is_array else geometry(values)
    if (known := _large.get(key)) is None or not known.holds():
        known = _large[key] = Saved((), values) if is_array else Saved([values])
    return known


def is_comparable(tensor: Tensor) -> bool:
    """Whether it has memory of its own, with one number for each element."""
    wraps_others = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return not (wraps_others or tensor.is_quantized or tensor.is_nested or tensor.is_meta)


def size_of(values: Any) -> int:
    return values.nbytes if isinstance(values, np.ndarray) else sum(x.nbytes for x in dense_parts(values))


def storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata if tensor.layout is torch.strided else id(tensor)


def geometry(tensor: Tensor) -> tuple[Any, ...]:
    if tensor.layout is not torch.strided:
        return (id(tensor),)
    return storage_of(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _bits(tensors: list[Tensor], copy: bool = False) -> Tensor:
    """As integers, so that NaN equals itself."""
    flat = torch._utils._flatten_dense_tensors(tensors).resolve_conj().resolve_neg()
    flat = flat.clone() if copy and len(tensors) == 1 else flat
    return flat.as_strided(flat.shape, (1,)).view(_BITS[flat.itemsize])
