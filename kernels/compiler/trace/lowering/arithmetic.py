"""Elementwise arithmetic, comparisons and casts."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...ir.graph import FLOAT, is_integer, is_wide
from ...ops.value import Operand, Value, apply, result_type
from .conventions import beyond_range
from .rules import lowers, require

for _name, *_others in (
    ("eq", Tensor.__eq__),
    ("ne", "not_equal", Tensor.__ne__),
    ("lt", "less"),
    ("le", "less_equal"),
    ("mul", "multiply"),
    ("atan2", "arctan2"),
    *[(name,) for name in ("minimum", "maximum", "hypot", "logaddexp")],
):
    lowers(_name, *_others)(partial(lambda name, a, other: apply(name, a, other), _name))

lowers("gt", "greater")(lambda a, other: apply("lt", other, a))
lowers("ge", "greater_equal")(lambda a, other: apply("le", other, a))
lowers("fmax")(lambda a, other: ((a >= other) + other.is_nan()).where(a, other))
lowers("fmin")(lambda a, other: ((a <= other) + other.is_nan()).where(a, other))
lowers("neg", "negative")(lambda x: -x)
lowers(Tensor.__rdiv__)(lambda a, other: other / a)
lowers("square")(lambda x: x * x)
lowers("reciprocal")(lambda x: 1.0 / x)
lowers("lerp")(lambda start, end, weight: start + weight * (end - start))
lowers("addcmul")(lambda x, a, b, *, value=1: x + a * b * value)
lowers("addcdiv")(lambda x, a, b, *, value=1: x + a / b * value)
lowers("isnan")(Value.is_nan)
lowers("isinf")(lambda x: x.apply("abs").apply("eq", math.inf))
lowers("isposinf")(lambda x: x.apply("eq", math.inf))
lowers("isneginf")(lambda x: x.apply("eq", -math.inf))
lowers("isfinite")(lambda x: x.apply("abs") < math.inf)
lowers(torch.where)(lambda condition, input, other: condition.where(input, other))
lowers(Tensor.where)(lambda x, condition, other: condition.where(x, other))
lowers("logical_not")(lambda x: x.apply("eq", 0))
lowers("logical_and")(lambda a, b: truth(a) * truth(b))
lowers("logical_or")(lambda a, b: truth(a) + truth(b))
lowers("logical_xor")(lambda a, b: truth(a).apply("ne", truth(b)))


def truth(x: Value) -> Value:
    return x.apply("ne", 0)


def _bitwise(on_flags: str, on_integers: str, a: Operand, other: Operand) -> Value:
    return apply(on_flags if result_type((a, other)) == torch.bool else on_integers, a, other)


lowers("bitwise_not", Tensor.__invert__)(lambda x: x.apply("eq", False) if x.dtype == torch.bool else -1 - x)
lowers("bitwise_and", Tensor.__and__, Tensor.__iand__)(partial(_bitwise, "minimum", "bitwise_and"))
lowers("bitwise_or", Tensor.__or__, Tensor.__ior__)(partial(_bitwise, "maximum", "bitwise_or"))
lowers("bitwise_xor", Tensor.__xor__, Tensor.__ixor__)(partial(_bitwise, "ne", "bitwise_xor"))


def _scaled(x: Any, alpha: float) -> Any:
    return x if alpha == 1 else x * alpha


def added(multiply: Any, x: Value, *factors: Any, beta: float = 1, alpha: float = 1, **named: Any) -> Value:
    """As `addmm`. With a beta of zero, x counts for nothing even where it is NaN."""
    product = _scaled(multiply(*factors, *[named[name] for name in sorted(named)]), alpha)
    return product + (_scaled(x, beta) if beta else x.zeros().with_flat_gradient(x))


lowers("add")(lambda a, other, *, alpha=1: apply("add", a, _scaled(other, alpha)))
lowers("sub", "subtract")(lambda a, other, *, alpha=1: apply("sub", a, _scaled(other, alpha)))
lowers("rsub", Tensor.__rsub__)(lambda a, other, *, alpha=1: apply("sub", other, _scaled(a, alpha)))


@lowers("isclose")
def is_close(
    a: Value, other: Value, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Value:
    error = (a * 1.0 - other * 1.0).apply("abs")
    close = a.apply("eq", other) + (error < math.inf) * (error <= (other * float(rtol)).apply("abs") + atol)
    return close + a.is_nan() * other.is_nan() if equal_nan else close


@lowers("pow", Tensor.__pow__, Tensor.__ipow__)
def power(base: Operand, exponent: Operand) -> Value:
    if isinstance(base, Value) and not isinstance(exponent, Value):
        if exponent in (2, 3, 4) and result_type((base, exponent)) == result_type((base, base)):
            square = base * base
            return square if exponent == 2 else square * (base if exponent == 3 else square)
        if exponent in (0.5, -0.5):
            return base.apply("sqrt") if exponent > 0 else 1.0 / base.apply("sqrt")
    return apply("pow", base, exponent)


lowers(Tensor.__rpow__)(lambda exponent, base: power(base, exponent))


@lowers("masked_fill")
def masked_fill(x: Value, mask: Value, value: Operand) -> Value:
    return cast(mask.where(value, x), x.dtype)


@lowers("nan_to_num")
def nan_to_num(x: Value, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None) -> Value:
    largest = torch.finfo(FLOAT).max
    result = x.is_nan().where(nan, x)  # an infinity that replaces NaN stays
    result = x.apply("eq", math.inf).where(largest if posinf is None else posinf, result)
    return x.apply("eq", -math.inf).where(-largest if neginf is None else neginf, result)


def cast(x: Value, dtype: torch.dtype) -> Value:
    if dtype == x.dtype:
        return x
    if dtype == torch.bool:
        return truth(x)
    require(dtype == FLOAT or (is_integer(dtype) and not dtype.is_complex), f"a cast to {dtype}")
    if dtype == FLOAT or not x.dtype.is_floating_point:
        return x.to(dtype)
    require(x.dtype == FLOAT, f"a tensor in {x.dtype}")
    wide = dtype if is_wide(dtype) else torch.int32
    limit, (undefined, above, below) = 2.0 ** (8 * wide.itemsize - 1), beyond_range(wide)
    outside = (x > 0.0).where(above, (x < 0.0).where(below, undefined))
    return (x.apply("abs") < limit).where(x.to(wide), outside).to(dtype)


def in_type(function: Callable[[Value], Value], x: Value, dtype: torch.dtype | None) -> Value:
    """A call's argument `dtype` is the type of its input and of its result."""
    return cast(function(cast(x, dtype)), dtype) if dtype else function(x)


@lowers(Tensor.to)
def to(x: Value, *targets: Any, non_blocking: bool = False, copy: bool = False, **named: Any) -> Value:
    result = x
    named.pop("memory_format", None)
    for target in (*targets, *named.values()):
        if isinstance(target, Value | torch.dtype):
            result = cast(x, target.dtype if isinstance(target, Value) else target)
        elif target is not None:
            require(torch.device(target).type == x.builder.device.type, f"a move to {target}")
    return result.clone() if copy else result


for _name in ("float", "long", "int", "short", "byte", "bool"):
    _dtype = torch.uint8 if _name == "byte" else getattr(torch, _name)
    lowers(getattr(Tensor, _name))(partial(lambda dtype, x, memory_format=None: cast(x, dtype), _dtype))
lowers(Tensor.type_as)(lambda x, other: cast(x, other.dtype))
lowers(Tensor.type, torch.as_tensor)(lambda x, dtype=None, device=None: to(x, dtype, device))
lowers(Tensor.cpu, "positive", "conj_physical")(lambda x: x)
lowers("clone")(lambda x, *, memory_format=None: x.apply("copy"))
lowers(Tensor.copy_)(lambda x, src, non_blocking=False: cast(src, x.dtype).expand(x.shape).apply("copy"))


@lowers("fill")
def fill(x: Value, value: Operand) -> Value:
    return cast(x.zeros().with_flat_gradient(x) + value, x.dtype)


lowers("zero")(lambda x: x.zeros().with_flat_gradient(x))
