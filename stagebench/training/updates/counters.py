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


def _to_int64(value: float) -> int:
    return ctypes.c_int64(int(value)).value


ROUNDINGS: dict[torch.dtype, Callable[[Any], Any]] = {
    torch.float32: _to_float32,
    torch.float64: float,
    torch.int64: _to_int64,
    torch.bool: bool,
}
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "pow", "neg", "abs", *_COMPARISONS)},
    **{f"__{name}__": getattr(operator, name) for name in ("floordiv", *_COMPARISONS)},
    **{name: getattr(math, name) for name in ("sqrt", "exp", "log", "cos")},
    **dict.fromkeys(("maximum", "clamp_min"), lambda x, y: y if math.isnan(y) else max(x, y)),
    **dict.fromkeys(("minimum", "clamp_max"), lambda x, y: y if math.isnan(y) else min(x, y)),
    "div": operator.truediv,
    "remainder": operator.mod,
    "clone": lambda x: x,
    "reciprocal": lambda x: 1 / x,
    "__rsub__": lambda x, other: other - x,
}


def could_count(tensor: Tensor) -> bool:
    return tensor.dtype in ROUNDINGS and tensor.untyped_storage().nbytes() == tensor.itemsize
