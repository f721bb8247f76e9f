"""Operators that work along one axis: normalisation and softmax."""

from math import prod
from typing import Any

from ..ir.strides import inverse
from .reductions import mean_over, sum_over
from .table import Result, define
from .value import Call, Value


def _along(x: Value, axis: int, op: str, *others: Value | None, **attributes: Any) -> Value:
    axis %= x.rank
    order = (*(other for other in x.order if other != axis), axis)
    stored = x.permute(order)
    rows = stored.reshape(prod(stored.shape[:-1]), x.shape[axis])
    return x.builder.emit(op, rows, *others, **attributes)[0].reshape(*stored.shape).permute(inverse(order))


def normalize(x: Value, weight: Value | None, bias: Value | None, eps: float, centre: bool) -> Value:
    """Layer normalisation over the last axis, or without `centre` RMS normalisation."""
    affine = (part and part.reshape(-1) for part in (weight, bias))
    return _along(x, -1, "normalize", *affine, centre=centre, eps=float(eps))


def _normalize_gradient(call: Call, g: Value, *_: None) -> list[Value]:
    (x, weight, _bias), (_result, means, scales), centre = (
        call.inputs,
        call.outputs,
        call.attributes["centre"],
    )
    if not g.builder.tracking:
        return g.builder.emit("normalize_backward", g, x, weight, means, scales, centre=centre)
    by_x, *parts = _by_composition(g, x, weight, call.attributes["eps"], centre)
    return [by_x, *[sum_over(part, (0,)).select(0, 0) for part in parts]]


def _by_composition(g: Value, x: Value, weight: Value | None, eps: float, centre: bool) -> list[Value]:
    """The gradients of a normalisation over axis 1, in operators that can be differentiated again.

    Those of the weight and the bias are not yet summed.
    """
    centred = x - mean_over(x, (1,)) if centre else x
    scale = 1.0 / (mean_over(centred * centred, (1,)) + eps).apply("sqrt")
    normal, weighted = centred * scale, g * weight if weight else g
    along = weighted - normal * mean_over(weighted * normal, (1,))
    return [(along - mean_over(weighted, (1,)) if centre else along) * scale, g * normal, g]


define(
    "normalize",
    lambda x, *_, **__: [Result(x.shape), Result(x.shape[:1]), Result(x.shape[:1])],  # with means and scales
    _normalize_gradient,
)
define("normalize_backward", lambda g, *_, **__: [Result(g.shape), Result(g.shape[1:]), Result(g.shape[1:])])


def normalize_channels(
    x: Value, weight: Value | None, bias: Value | None, eps: float
) -> tuple[Value, Value, Value]:
    """Each channel of [groups, rows, channels] over its rows. Also gives the means and the variances."""
    means, variances = x.builder.emit("moments", x.detach())
    scales = 1.0 / (variances + eps).apply("sqrt")
    inputs = x, means, scales, weight, bias, None, None  # the last two and the ReLU are for the fusion pass
    return x.builder.emit("batch_norm", *inputs, relu=False, eps=eps)[0], means, variances


def _batch_norm_gradient(call: Call, g: Value) -> list[Value | None]:
    x, means, scales, weight, *_ = call.inputs
    if g.builder.tracking:
        by_x, *parts = _by_composition(g, x, weight, call.attributes["eps"], centre=True)
    else:
        by_x, *parts = g.builder.emit("batch_norm_backward", g, x, means, scales, weight)
    return [by_x, None, None, *[sum_over(part, range(part.rank - 1)).reshape(-1) for part in parts]]


define("moments", lambda x: [Result(x.shape[::2])] * 2)
define("batch_norm", lambda x, *_, **__: [Result(x.shape)], _batch_norm_gradient)
define("batch_norm_backward", lambda g, *_: [Result(g.shape), *[Result(g.shape[::2])] * 2])


def softmax(x: Value, axis: int, logarithm: bool = False) -> Value:
    return _along(x, axis, "softmax", logarithm=logarithm)


def _softmax_gradient(call: Call, g: Value) -> list[Value]:
    (y,) = call.outputs
    if not g.builder.tracking:
        return g.builder.emit("softmax_backward", g, y, **call.attributes)
    if call.attributes["logarithm"]:
        return [g - y.apply("exp") * sum_over(g, (1,))]
    return [y * (g - sum_over(g * y, (1,)))]


define("softmax", lambda x, logarithm: [Result(x.shape)], _softmax_gradient)
define("softmax_backward", lambda g, y, logarithm: [Result(g.shape)])
