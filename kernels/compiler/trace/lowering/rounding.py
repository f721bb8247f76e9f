"""Rounding, signs, rounded division and remainders."""

import math
from functools import partial

import torch
from torch import Tensor

from ...ir.graph import FLOAT, is_integer
from ...ops.elementwise import truncated
from ...ops.value import Operand, Value, apply, result_type
from .rules import lowers, require


def _trunc(x: Value) -> Value:
    return truncated(x) if x.dtype == FLOAT else x.apply("copy")


lowers("abs", "absolute")(lambda x: x.apply("abs"))
lowers("sign", "sgn")(lambda x: x.apply("sign"))
lowers("floor")(lambda x: x.apply("floor"))
lowers("ceil")(lambda x: -(-x).apply("floor"))
lowers("trunc", "fix")(_trunc)
lowers("frac")(lambda x: x - _trunc(x))
lowers("signbit")(lambda x: apply("copysign", 1.0, x) < 0.0)
lowers("heaviside")(lambda x, values: x.apply("eq", 0).where(values, x > 0))


@lowers("copysign")
def copy_sign(x: Value, other: Operand) -> Value:
    """A graph does not tell the number -0 from 0."""
    return x.apply("copysign", other if isinstance(other, Value) else math.copysign(1.0, other))


@lowers("round", torch.special.round)
def round_to(x: Value, *, decimals: int = 0) -> Value:
    if not decimals:
        return x.apply("round")
    scale = 10.0 ** abs(decimals)
    return (x * scale).apply("round") / scale if decimals > 0 else (x / scale).apply("round") * scale


def _falls_short(rest: Value, divisor: Operand) -> Value:
    """Whether the truncated quotient, which leaves this rest, is above the floored one."""
    return rest.apply("ne", 0.0) * (rest < 0.0).apply("ne", divisor < 0)


def _floor_quotient(a: Operand, b: Operand) -> Value:
    """From the exact rest, since a / b may have been rounded up to a whole number."""
    rest = apply("fmod", a, b)
    whole = ((a - rest) / b - _falls_short(rest, b)).apply("round")
    return (rest.zeros() + b).apply("eq", 0.0).where(apply("div", a, b), whole).with_flat_gradient(a, b)


@lowers("div", "divide", "true_divide")
def divide(a: Operand, other: Operand, *, rounding_mode: str | None = None) -> Value:
    if rounding_mode is None:
        return apply("div", a, other)
    if is_integer(result_type((a, other))):
        return apply(f"{rounding_mode}_divide", a, other)
    if rounding_mode == "floor":
        return _floor_quotient(a, other)
    return truncated(apply("div", a, other)).with_flat_gradient(a, other)


def _remainder(rounding_mode: str, a: Operand, other: Operand) -> Value:
    plain = a - divide(a, other, rounding_mode=rounding_mode).detach() * other
    if is_integer(plain.dtype):
        return plain
    rest = apply("fmod", a, other)
    if rounding_mode == "floor":
        rest = _falls_short(rest, other).where(rest + other, rest)
    return rest.with_gradient_of(plain)


lowers("floor_divide", Tensor.__floordiv__)(partial(divide, rounding_mode="floor"))
lowers(Tensor.__rfloordiv__)(lambda a, other: divide(other, a, rounding_mode="floor"))
lowers("remainder")(partial(_remainder, "floor"))
lowers(Tensor.__rmod__)(lambda a, other: _remainder("floor", other, a))
lowers("fmod")(partial(_remainder, "trunc"))


def _shifted(left: bool, x: Operand, other: Operand) -> Value:
    """By a number of places that is the same at every step."""
    require(isinstance(x, Value) and isinstance(other, int), "a shift by a tensor")
    assert isinstance(x, Value) and isinstance(other, int)
    require(0 <= other < 8 * x.dtype.itemsize - 1, "a shift beyond the type's width")
    return x.apply("mul" if left else "floor_divide", 2**other)


lowers("bitwise_left_shift", Tensor.__lshift__)(partial(_shifted, True))
lowers("bitwise_right_shift", Tensor.__rshift__)(partial(_shifted, False))
