"""Arithmetic on one number, as Python does it. A double is held as the bits of a 64-bit integer."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .operators import Result, define
from .value import Value


def _require_equal(a: float, b: float) -> float:
    if a != b:
        raise ValueError("a condition has another answer")
    return 0.0


def _from(module: Any, names: str) -> dict[str, Callable[..., Any]]:
    return {name: getattr(module, name) for name in names.split()}


# In the order of csrc/cpu/operators/python_float.cpp.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "float": float,
    **_from(operator, "neg abs add sub mul lt le eq ne"),
    "max": max,
    "min": min,
    **_from(math, "tanh atan erf"),
    **_from(operator, "truediv"),
    **_from(math, "pow hypot sqrt exp expm1 log log1p log2 log10 sin cos tan"),
    "require_equal": _require_equal,
}
_NUMBERS = {name: number for number, name in enumerate(FUNCTIONS)}
BITS = torch.int64


def python_float(function: str, operands: Sequence[Value], dtype: torch.dtype = BITS) -> Value:
    """An operand is a float, a flag, or a double's bits in an integer or in two floats."""
    a, *others = [x.detach().flatten() for x in operands]
    b = others[0] if others else None
    return a.emit("python_float", b, function=_NUMBERS[function], dtype=dtype).reshape()


define("python_float", results=lambda a, b, function, dtype: [Result((1,), dtype)], may_raise=True)
