"""For each elementwise function and each of its arguments: gradient(g, result, *arguments).

At kinks and ties they give what autograd gives.
"""

import math
from collections.abc import Callable
from typing import Any


def _share(g: Any, ahead: Any, behind: Any) -> Any:
    """All of g, half of it in a tie, or none."""
    return (ahead < behind).where(0.0, ((ahead <= behind).where(g * 0.5, g)))


def _by_base(g: Any, y: Any, base: Any, exponent: Any) -> Any:
    slope = g * exponent * base.apply("pow", exponent - 1.0)
    return slope if isinstance(exponent, float | int) else exponent.apply("eq", 0.0).where(0.0, slope)


def _by_exponent(g: Any, y: Any, base: Any, exponent: Any) -> Any:
    if isinstance(base, float | int):
        base = y.zeros() + base
    return (base.apply("eq", 0.0) * (exponent >= 0.0)).where(0.0, g * y * base.apply("log"))


def _flat(g: Any, *_: Any) -> Any:
    return g.zeros()


DERIVATIVES: dict[str, tuple[Callable[..., Any] | None, ...]] = {
    "copy": (lambda g, y, x: g,),
    "neg": (lambda g, y, x: -g,),
    "abs": (lambda g, y, x: g * x.apply("sign"),),
    "sign": (_flat,),
    "floor": (_flat,),
    "round": (_flat,),
    "sqrt": (lambda g, y, x: g / (y * 2.0),),
    "exp": (lambda g, y, x: g * y,),
    "expm1": (lambda g, y, x: g * (y + 1.0),),
    "log": (lambda g, y, x: g / x,),
    "log1p": (lambda g, y, x: g / (x + 1.0),),
    "sin": (lambda g, y, x: g * x.apply("cos"),),
    "cos": (lambda g, y, x: -g * x.apply("sin"),),
    "tanh": (lambda g, y, x: g * (1.0 - y * y),),
    "sigmoid": (lambda g, y, x: g * (1.0 - y) * y,),
    "erf": (lambda g, y, x: g * (2 / math.sqrt(math.pi)) * (-x * x).apply("exp"),),
    "relu": (lambda g, y, x: g.apply("gate", y),),
    "gelu": (lambda g, y, x: g * x.apply("gelu_slope"),),
    "silu": (lambda g, y, x: g * x.apply("silu_slope"),),
    "add": (lambda g, y, a, b: g, lambda g, y, a, b: g),
    "sub": (lambda g, y, a, b: g, lambda g, y, a, b: -g),
    "mul": (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "div": (lambda g, y, a, b: g / b, lambda g, y, a, b: -g * (y / b)),
    "pow": (_by_base, _by_exponent),
    "maximum": (lambda g, y, a, b: _share(g, a, b), lambda g, y, a, b: _share(g, b, a)),
    "minimum": (lambda g, y, a, b: _share(g, b, a), lambda g, y, a, b: _share(g, a, b)),
    "where": (None, lambda g, y, c, a, b: c.where(g, 0.0), lambda g, y, c, a, b: c.where(0.0, g)),
}
