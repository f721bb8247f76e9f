"""Exponentials, logarithms, angles, and the error and gamma functions."""

import math
from functools import partial
from typing import Any

import torch
from torch import special

from ...ir.graph import FLOAT
from ...ops.value import Operand, Value, apply, total
from .conventions import slopes
from .rules import lowers, require

_LOG_2 = math.log(2)
_MAX_ORDER = 30  # leaves room for derivatives below kMaxOrder in elementwise.cpp


def _unary(function: str, *others: Any) -> None:
    """The call of that name is the elementwise function, and so are the others."""
    lowers(function, *others)(lambda x: x.apply(function))


for _name in ("cos", "exp", "log", "sin", "sqrt", "tanh"):
    _unary(_name)
for _name in ("asin", "acos", "asinh", "acosh"):
    _unary(_name, "arc" + _name[1:])
for _name in ("erf", "erfc", "erfinv", "expm1", "log1p"):
    _unary(_name, getattr(special, _name))
_unary("sigmoid", special.expit)
_unary("lgamma", special.gammaln)

lowers("digamma", special.digamma, special.psi)(lambda x: x.apply("polygamma", 0.0))
lowers("rsqrt")(lambda x: 1.0 / x.apply("sqrt"))
lowers("exp2", special.exp2)(lambda x: apply("pow", 2.0, x))
lowers("log2")(lambda x: x.apply("log") * (1 / _LOG_2))
lowers("log10")(lambda x: x.apply("log") * (1 / math.log(10)))
lowers("logaddexp2")(lambda a, other: (a * _LOG_2).apply("logaddexp", other * _LOG_2) / _LOG_2)
lowers("tan")(lambda x: x.apply("sin") / x.apply("cos"))
lowers("atan", "arctan")(lambda x: x.apply("atan2", 1.0))
lowers("cosh")(lambda x: (x.apply("exp") + (x * -1.0).apply("exp")) * 0.5)
lowers("sinh")(lambda x: (x.apply("expm1") - (x * -1.0).apply("expm1")) * 0.5)
lowers("atanh", "arctanh")(lambda x: (x.apply("log1p") - (x * -1.0).apply("log1p")) * 0.5)
lowers("deg2rad")(lambda x: x * (math.pi / 180))
lowers("rad2deg")(lambda x: x * (180 / math.pi))
lowers(special.ndtr)(lambda x: ((x * math.sqrt(0.5)).apply("erf") + 1.0) * 0.5)


@lowers("sinc", special.sinc)
def sinc(x: Value) -> Value:
    zero = x.apply("eq", 0)
    angle = zero.where(1.0, x * math.pi)
    return zero.where(1.0, angle.apply("sin") / angle)


@lowers("logit", special.logit)
def logit(x: Value, eps: float | None = None) -> Value:
    if eps is not None and eps >= 0:
        x = (x < eps).where(eps, (x > 1 - eps).where(1 - eps, x))
    return x.apply("logit")


@lowers("ldexp")
def ldexp(x: Value, other: Value) -> Value:
    require(other.dtype == FLOAT, "integer exponents")
    return x * apply("pow", 2.0, other)


def _times_logarithm(function: str, x: Operand, other: Operand) -> Value:
    """Zero where x is, unless the other is NaN."""
    builder = next(each.builder for each in (x, other) if isinstance(each, Value))
    x, y = (each if isinstance(each, Value) else builder.full((), each) for each in (x, other))
    logarithm, zero = y.apply(function), x.apply("eq", 0)
    result = (zero * y.apply("eq", y)).where(0.0, x * logarithm)
    if not result.tracked:
        return result
    # Where the logarithm is not finite, a zero gets no gradient, but may still pass NaN to the other.
    edge = 0.0 if function == "log" else -1.0
    outside = zero * (y <= edge)
    if math.isnan(slopes("xlogy", (0.0, 0.0))[1]):
        return result.with_gradient_of(outside.where(0.0, x) * logarithm)
    return result.with_gradient_of(outside.where(0.0, x) * outside.where(1.0, y).apply(function))


xlogy = lowers("xlogy", special.xlogy)(partial(_times_logarithm, "log"))
lowers(special.xlog1py)(partial(_times_logarithm, "log1p"))


@lowers(special.entr)
def entropy(x: Value) -> Value:
    return (x < 0).where(-math.inf, -xlogy(x, x)).with_gradient_of(x * -x.apply("log"))


@lowers(torch.polygamma, special.polygamma)
def polygamma(n: int, input: Value) -> Value:
    require(n <= _MAX_ORDER, f"an order above {_MAX_ORDER}")
    return input.apply("polygamma", float(n))


lowers(torch.Tensor.polygamma, torch.Tensor.polygamma_)(lambda x, n: polygamma(n, x))


@lowers("mvlgamma", special.multigammaln)
def multivariate_log_gamma(x: Value, p: int) -> Value:
    return total([(x - n / 2).apply("lgamma") for n in range(p)]) + p * (p - 1) * math.log(math.pi) / 4
