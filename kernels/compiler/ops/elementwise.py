"""Elementwise functions. At kinks and ties their gradients are autograd's."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ..ir.strides import broadcast_shape
from .operators import Result, define
from .value import COMPARISONS, ON_INTEGERS, Call, Operand, Value, computing_type


def _share(g: Any, ahead: Any, behind: Any) -> Any:
    """All of g, half of it in a tie, or none."""
    return (ahead < behind).where(0.0, ((ahead <= behind).where(g * 0.5, g)))


def _by_base(g: Any, y: Any, base: Any, exponent: Any) -> Any:
    if not exponent:
        return _flat(g)
    slope = g * (exponent * base.apply("pow", exponent - 1.0))
    return exponent.apply("eq", 0.0).where(0.0, slope) if isinstance(exponent, Value) else slope


def _by_exponent(g: Any, y: Any, base: Any, exponent: Any) -> Any:
    if isinstance(base, float | int):
        base = y.zeros() + base
    return g * (base.apply("eq", 0.0) * (exponent >= 0.0)).where(0.0, y * base.apply("log"))


def _gelu_curvature(g: Any, y: Any, x: Any) -> Any:
    return g * (x * x * -0.5).apply("exp") * (2.0 - x * x) * (2 * math.pi) ** -0.5


def _silu_curvature(g: Any, y: Any, x: Any) -> Any:
    s = x.apply("sigmoid")
    return g * s * (1.0 - s) * (2.0 + x * (1.0 - 2.0 * s))


def _elu_slope(g: Any, y: Any, x: Any, alpha: float) -> Any:
    """As in autograd, it has no curvature at zero."""
    return (x > 0.0).where(g, g * alpha * (x >= 0.0).where(0.0, x).apply("exp"))


def _flat(g: Any, *_: Any) -> Any:
    return g.emptied()  # an empty gradient counts as zero, and costs nothing


def truncated(x: Value) -> Value:
    return x.apply("abs").apply("floor").apply("copysign", x).with_flat_gradient(x)


def _by_leg(g: Any, other: Any, a: Any, b: Any) -> Any:
    squares = a * a + b * b
    return g * other * squares.apply("eq", 0.0).where(0.0, 1.0 / squares)


def _logit_slope(g: Any, y: Any, x: Any) -> Any:
    return ((x >= 0.0) * (x <= 1.0)).where(g / (x * (1.0 - x)), math.nan)


# For each argument: gradient(g, result, *arguments).
_DERIVATIVES: dict[str, tuple[Callable[..., Any] | None, ...]] = {
    "copy": (lambda g, y, x: g,),
    "neg": (lambda g, y, x: -g,),
    "abs": (lambda g, y, x: g * x.apply("sign"),),
    "sign": (_flat,),
    "floor": (_flat,),
    "round": (_flat,),
    "bfloat16": (lambda g, y, x: g,),
    "sqrt": (lambda g, y, x: g / (y * 2.0),),
    "exp": (lambda g, y, x: g * y,),
    "expm1": (lambda g, y, x: g * (y + 1.0),),
    "log": (lambda g, y, x: g / x,),
    "log1p": (lambda g, y, x: g / (x + 1.0),),
    "sin": (lambda g, y, x: g * x.apply("cos"),),
    "cos": (lambda g, y, x: -g * x.apply("sin"),),
    "tanh": (lambda g, y, x: g * (1.0 - y * y),),
    "sigmoid": (lambda g, y, x: g * (1.0 - y) * y,),
    "log_sigmoid": (lambda g, y, x: g * (-x).apply("sigmoid"),),
    "erf": (lambda g, y, x: g * (2 / math.sqrt(math.pi)) * (-x * x).apply("exp"),),
    "erfc": (lambda g, y, x: g * (-2 / math.sqrt(math.pi)) * (-x * x).apply("exp"),),
    "erfinv": (lambda g, y, x: g * (math.sqrt(math.pi) / 2) * (y * y).apply("exp"),),
    "lgamma": (lambda g, y, x: g * x.apply("polygamma", 0.0),),
    "polygamma": (lambda g, y, x, order: g * x.apply("polygamma", order + 1.0), None),
    "asin": (lambda g, y, x: g / (1.0 - x * x).apply("sqrt"),),
    "acos": (lambda g, y, x: -g / (1.0 - x * x).apply("sqrt"),),
    "asinh": (lambda g, y, x: g / (x * x + 1.0).apply("sqrt"),),
    "acosh": (lambda g, y, x: g / (x * x - 1.0).apply("sqrt"),),
    "logit": (_logit_slope,),
    "atan2": (lambda g, y, a, b: _by_leg(g, b, a, b), lambda g, y, a, b: _by_leg(-g, a, a, b)),
    "hypot": (lambda g, y, a, b: g * (a / y), lambda g, y, a, b: g * (b / y)),
    "logaddexp": (
        lambda g, y, a, b: g * (a - b).apply("sigmoid"),
        lambda g, y, a, b: g * (b - a).apply("sigmoid"),
    ),
    "copysign": (lambda g, y, a, b: g * a.apply("eq", 0.0).where(0.0, y / a), _flat),
    "fmod": (lambda g, y, a, b: g, lambda g, y, a, b: -g * truncated(a / b)),
    "relu": (lambda g, y, x: g.apply("gate", y),),
    "gelu": (lambda g, y, x: g * x.apply("gelu_slope"),),
    "silu": (lambda g, y, x: g * x.apply("silu_slope"),),
    "normal_cdf": (lambda g, y, x: g * x.apply("normal_density"),),
    "normal_density": (lambda g, y, x: -g * x * y,),
    "gelu_slope": (_gelu_curvature,),
    "silu_slope": (_silu_curvature,),
    "gate": (lambda g, y, a, b: g.apply("gate", b), _flat),
    "through": (None, lambda g, y, a, b: g),
    # With PyTorch's guards: the denominator stops at 1e-12, as the loss's logarithms do at -100.
    "bce": (
        lambda g, y, x, target: g * (x - target) / ((1.0 - x) * x).apply("maximum", 1e-12),
        lambda g, y, x, target: g * ((-x).apply("log1p") - x.apply("log")),
    ),
    "add": (lambda g, y, a, b: g, lambda g, y, a, b: g),
    "elu": (_elu_slope, None),
    "sub": (lambda g, y, a, b: g, lambda g, y, a, b: -g),
    "mul": (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "div": (lambda g, y, a, b: g / b, lambda g, y, a, b: -g * (y / b)),
    "pow": (_by_base, _by_exponent),
    "maximum": (lambda g, y, a, b: _share(g, a, b), lambda g, y, a, b: _share(g, b, a)),
    "minimum": (lambda g, y, a, b: _share(g, b, a), lambda g, y, a, b: _share(g, a, b)),
    "where": (None, lambda g, y, c, a, b: c.where(g, 0.0), lambda g, y, c, a, b: c.where(0.0, g)),
}


def _results(function: str, *operands: Operand) -> list[Result]:
    values = [x for x in operands if isinstance(x, Value)]
    shape = broadcast_shape(*[x.shape for x in values])
    dtype = torch.bool if function in COMPARISONS else computing_type(function, operands)
    # As in PyTorch, it follows its largest input through memory: a transposed batch stays batch-major.
    largest = values[0] if values[0].shape == shape else max(values, key=lambda x: x.size)
    return [Result(shape, dtype, largest.view.expanded(shape).order)]


def _gradient(function: str, call: Call, g: Value) -> list[Value | None]:
    pairs = zip(call.inputs, _DERIVATIVES[function], strict=True)
    return [
        rule(g, *call.outputs, *call.inputs) if rule and isinstance(x, Value) and x.tracked else None
        for x, rule in pairs
    ]


FUNCTIONS = frozenset(_DERIVATIVES) | ON_INTEGERS
for _name in FUNCTIONS:
    define(_name, results=partial(_results, _name), gradient=partial(_gradient, _name))

COPIES = frozenset({"full", "cast", "contiguous", "through"})  # of their first input, once laid out
define("full", results=lambda number, dtype: [Result((), dtype)])
define("cast", results=lambda x, dtype: [Result(x.shape, dtype, x.order)], gradient=lambda call, g: [g])
define("contiguous", results=lambda x: [Result(x.shape, x.dtype)], gradient=lambda call, g: [g])
