"""`clamp`, whose gradient at a bound depends on the version of PyTorch."""

from ...ops.movement import take
from ...ops.value import Operand, Value, apply, total
from .conventions import clamp_slopes, slopes
from .rules import lowers


def _bounded(x: Value, bound: Operand, lower: bool) -> Value:
    result = apply("maximum" if lower else "minimum", x, bound)
    if not result.tracked:
        return result
    call = "clamp_min" if lower else "clamp_max"
    shares = slopes(call, (0.0, 0.0)) if isinstance(bound, Value) else slopes(call, (0.0,), 0.0)
    parts = []
    for (one, other), share in zip(((x, bound), (bound, x)), shares, strict=False):
        if isinstance(one, Value) and one.tracked:
            low, high = (other, one) if lower else (one, other)
            weight = apply("le" if share == 1 else "lt", low, high).where(one, 0.0)
            parts.append(weight if share in (0, 1) else apply("eq", low, high).where(one * share, weight))
    return result.with_gradient_of(total(parts))


def _between_tensors(x: Value, low: Value, high: Value) -> Value:
    """The gradient goes by how the three are ordered."""
    result = x.apply("maximum", low).apply("minimum", high)
    if not result.tracked:
        return result
    pairs = (x, low), (x, high), (low, high)
    first, second, third = ((a > b) * 1.0 + (a >= b) for a, b in pairs)
    ordering = result.is_nan().where(len(clamp_slopes()) - 1.0, first * 9.0 + second * 3.0 + third)
    shares = take(x.builder.constant(clamp_slopes()), 0, ordering)
    parts = [
        (shares.select(-1, n) > 0.0).where(each * shares.select(-1, n), 0.0)
        for n, each in enumerate((x, low, high))
    ]
    return result.with_gradient_of(total(parts))


@lowers("clamp", "clip")
def clamp(x: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
    if isinstance(min, Value) and isinstance(max, Value):
        return _between_tensors(x, min, max)
    x = x if min is None else _bounded(x, min, lower=True)
    return x if max is None else _bounded(x, max, lower=False)


lowers("clamp_min")(lambda x, min: clamp(x, min))
lowers("clamp_max")(lambda x, max: clamp(x, None, max))
