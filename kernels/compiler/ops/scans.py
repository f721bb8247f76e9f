"""Running products and their relatives, all from one linear recurrence."""

from math import prod

import torch

from ..ir.graph import FLOAT
from ..ir.strides import inverse
from .movement import concatenate, gather
from .ordering import running_argmax
from .table import Result, define
from .value import Call, Value


def _gradient(call: Call, g: Value) -> list[Value | None]:
    (a, _), (h,), reverse = call.inputs, call.outputs, call.attributes["reverse"]
    (u,) = g.builder.emit("recurrence", a, g, reverse=not reverse)
    earlier, later = (u, h) if reverse else (h, u)
    steps = h.shape[1] - 1
    links = earlier.narrow(1, 0, steps) * later.narrow(1, 1, steps)
    return [concatenate([h.narrow(1, 0, 1).zeros(), links], 1) if a.tracked else None, u]


define("recurrence", lambda a, b, reverse: [Result(a.shape, a.dtype)], _gradient)


def recurrence(a: Value, b: Value, axis: int) -> Value:
    """h[t] = b[t] + a[t] h[t - 1], from h[0] = b[0]. Both have one shape, and hold floats or int64."""
    if not b.size:
        return a + b
    order = b.order
    shape, place = b.permute(order).shape, order.index(axis % b.rank)
    folded = [x.permute(order).reshape(prod(shape[:place]), shape[place], -1) for x in (a, b)]
    return b.builder.emit("recurrence", *folded, reverse=False)[0].reshape(*shape).permute(inverse(order))


def cumprod(x: Value, axis: int) -> Value:
    """Floats, or else 64-bit integers. The gradient divides by nothing, so it is exact at zeros."""
    x, axis = x if x.dtype == FLOAT else x.to(torch.int64), axis % x.rank
    first = x.builder.constant(torch.arange(x.shape[axis]) == 0).reshape(
        x.shape[axis], *[1] * (x.rank - axis - 1)
    )
    return recurrence(x, first.where(x, -0.0 if x.dtype == FLOAT else 0), axis)  # adding -0 keeps any sign


def logcumsumexp(x: Value, axis: int) -> Value:
    """Each sum is scaled by its largest term, which is kept finite so that infinities do not cancel."""
    if not x.size:
        return x.apply("copy")
    limit, steps = torch.finfo(FLOAT).max, x.shape[axis] - 1
    peak = gather(x.detach(), axis, running_argmax(x, axis)).apply("maximum", -limit).apply("minimum", limit)
    before = concatenate([peak.narrow(axis, 0, 1), peak.narrow(axis, 0, steps)], axis)
    return recurrence((before - peak).apply("exp"), (x - peak).apply("exp"), axis).apply("log") + peak
