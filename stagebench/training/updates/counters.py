"""Tensors of one element that no data reaches, such as Adam's `step`, are followed as Python numbers."""

import ctypes
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _to_float32(value: float) -> float:
    return ctypes.c_float(value).value


ROUNDINGS: dict[torch.dtype, Callable[[Any], Any]] = {
    torch.float32: _to_float32,
    torch.float64: float,
    torch.int64: int,
    torch.bool: bool,
}
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", *_COMPARISONS)},
    **{f"__{name}__": getattr(operator, name) for name in ("floordiv", *_COMPARISONS)},
    **{name: getattr(math, name) for name in ("pow", "sqrt", "exp", "log", "cos")},
    **dict.fromkeys(("maximum", "clamp_min"), max),
    **dict.fromkeys(("minimum", "clamp_max"), min),
    "div": operator.truediv,
    "remainder": operator.mod,
    "clone": lambda x: x,
    "reciprocal": lambda x: 1 / x,
    "__rsub__": lambda x, other: other - x,
    "__rdiv__": lambda x, other: other / x,
}


def could_count(tensor: Tensor) -> bool:
    return tensor.dtype in ROUNDINGS and tensor.untyped_storage().nbytes() == tensor.itemsize
