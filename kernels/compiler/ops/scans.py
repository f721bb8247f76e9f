"""Running products and their relatives, all from one linear recurrence."""

import torch

from ..ir.graph import FLOAT
from .movement import concatenate, gather
from .operators import define
from .ordering import running_position
from .reductions import scan
from .value import Call, Value


def _gradient(call: Call, g: Value) -> list[Value | None]:
    (a, _), (h,), reverse = call.inputs, call.outputs, call.attributes["reverse"]
    u = a.emit("recurrence", g, reverse=not reverse)
    earlier, later = (u, h) if reverse else (h, u)
    steps = h.shape[1] - 1
    links = earlier.narrow(1, 0, steps) * later.narrow(1, 1, steps)
    return [concatenate([h.narrow(1, 0, 1).zeros(), links], 1) if a.tracked else None, u]


define("recurrence", gradient=_gradient)


def recurrence(a: Value, b: Value, axis: int) -> Value:
    """h[t] = b[t] + a[t] h[t - 1], from h[0] = b[0]. Both have one shape, and hold floats or int64."""
    return scan("recurrence", axis, a, b) if b.size else a + b


def cumprod(x: Value, axis: int) -> Value:
    """Floats, or else 64-bit integers. The gradient divides by nothing, so it is exact at zeros."""
    x = x.widened()
    first = x.builder.constant(torch.arange(x.shape[axis]) == 0).along(axis, x.rank)
    return recurrence(x, first.where(x, -0.0 if x.dtype == FLOAT else 0), axis)  # adding -0 keeps any sign


def logcumsumexp(x: Value, axis: int) -> Value:
    """Each sum is scaled by its largest term, which is kept finite so that infinities do not cancel."""
    if not x.size:
        return x.apply("copy")
    limit, largest = torch.finfo(FLOAT).max, gather(x.detach(), axis, running_position(x, axis))
    peak = largest.apply("maximum", -limit).apply("minimum", limit)
    decay = (preceding(peak, axis) - peak).apply("exp")
    return recurrence(decay, (x - peak).apply("exp"), axis).apply("log") + peak


def preceding(x: Value, axis: int) -> Value:
    """Each element's neighbour along the axis. The first stands for its own."""
    return concatenate([x.narrow(axis, 0, 1), x.narrow(axis, 0, x.shape[axis] - 1)], axis)
