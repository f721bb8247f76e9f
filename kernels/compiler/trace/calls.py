"""Kinds of PyTorch call that the recorder handles without a lowering rule."""

from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import Any

import numpy as np
import torch
from torch import Tensor


def functions(names: str) -> frozenset[Any]:
    found = [getattr(owner, name, None) for name in names.split() for owner in (torch, Tensor)]
    return frozenset(function for function in found if callable(function) and not isinstance(function, type))


def listed(arguments: Sequence[Any]) -> Sequence[Any]:
    """For calls that take several arguments, or one list of them."""
    return arguments[0] if len(arguments) == 1 and isinstance(arguments[0], Sequence) else arguments


def _getters(names: str) -> frozenset[Any]:
    return frozenset(getattr(Tensor, name).__get__ for name in names.split())


# They look at a tensor's shape and type, never at its values.
METADATA = _getters(
    "shape dtype device ndim requires_grad is_cuda is_cpu is_nested is_sparse layout"
) | functions(
    "size dim ndimension numel nelement __len__ is_floating_point is_complex is_contiguous element_size "
    "is_conj zeros_like ones_like empty_like full_like new_zeros new_ones new_empty new_full new_tensor new"
)
DETACHES = functions("detach") | _getters("data")
# Their result shares the first argument's memory, or for the reshapes may be a copy in the same order.
VIEWS = (
    DETACHES
    | _getters("H mH T mT real")
    | functions("hsplit vsplit dsplit unsafe_chunk unsafe_split unfold adjoint resolve_conj resolve_neg")
    | functions(
        "view view_as reshape reshape_as flatten unflatten ravel contiguous t transpose swapaxes "
        "swapdims permute movedim moveaxis squeeze unsqueeze expand expand_as broadcast_to narrow select "
        "chunk split split_with_sizes tensor_split unbind diagonal conj real view_as_real view_as_complex"
    )
)
# Our layouts need not be PyTorch's, so a `view` that it allows may need a copy here.
FORGIVING: dict[Any, Callable[..., Tensor]] = {Tensor.view: Tensor.reshape, Tensor.view_as: Tensor.reshape_as}
REQUIRES_GRAD = frozenset({Tensor.requires_grad_, vars(torch._C.TensorBase)["requires_grad"].__set__})
READS_VALUES = functions(
    "item tolist numpy __bool__ __float__ __int__ __index__ __array__ __format__ __repr__"
)
VALIDATIONS = functions("_is_all_true _is_any_true")  # how PyTorch itself checks arguments
CASTS = functions("to type type_as") | {Tensor.float, Tensor.long, Tensor.int, Tensor.bool}

_AUGMENTED = ("add", "sub", "mul", "div", "pow", "and", "or", "xor", "mod")
_ASSIGNMENTS = {"__setitem__", "__set__", *[f"__i{name}__" for name in _AUGMENTED]}


def name_of(function: Any) -> str:
    name = getattr(function, "__name__", repr(function))
    return function.__self__.__name__ if name in ("__get__", "__set__") else name


def writes_first_argument(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    return name in _ASSIGNMENTS or (name.endswith("_") and not name.endswith("__"))


def is_plain_index(index: Any) -> bool:
    """Whether x[index] is a view."""
    if isinstance(index, tuple):
        return all(map(is_plain_index, index))
    if isinstance(index, slice):
        return not tensors_in(index)
    return isinstance(index, int | np.integer | EllipsisType | None) and not isinstance(index, bool)


def selects_by_tensor(index: Any) -> bool:
    """Whether x[index] is a view although it holds tensors: integers without axes count as numbers."""
    others = [each for each in (index if isinstance(index, tuple) else [index]) if not is_plain_index(each)]
    return bool(others) and all(
        isinstance(each, Tensor) and not each.ndim and each.dtype not in (torch.bool, torch.uint8)
        for each in others
    )


def tensors_in(*items: Any) -> list[Tensor]:
    found = []
    for item in items:
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, list | tuple):
            found += tensors_in(*item)
        elif isinstance(item, slice):
            found += tensors_in(item.start, item.stop, item.step)
    return found
