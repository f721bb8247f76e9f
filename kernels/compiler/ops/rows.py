"""Operators that work along one axis: normalisation and softmax."""

from collections.abc import Callable

from ..ir.strides import inverse, merged_shape
from .operators import Result, define
from .reductions import mean_over, sum_over
from .value import Call, Value


def on_rows(x: Value, axis: int, function: Callable[[Value], Value]) -> Value:
    """The function gets the lines along that axis as a matrix's rows, in their order in memory."""
    axis %= x.rank
    order = (*(other for other in x.order if other != axis), axis)
    stored = x.permute(order)
    result = function(stored.as_rows())
    return result.reshape(*stored.shape[:-1], result.shape[-1]).permute(inverse(order))


def normalize(x: Value, weight: Value | None, bias: Value | None, eps: float, centre: bool) -> Value:
    """Layer normalisation over the last axis, or without `centre` RMS normalisation."""
    affine = [part and part.flatten() for part in (weight, bias)]
    order = (*(axis for axis in x.order if axis != x.rank - 1), x.rank - 1)
    stored = x.permute(order)
    # The kernel takes several matrices, such as the heads within a packed projection. Their rows are the
    # longer axis.
    lengths = merged_shape(stored.view.resized(-1, 1))
    matrices = stored.reshape(*lengths, x.shape[-1]) if len(lengths) == 2 else stored.as_rows().unsqueeze(0)
    swap = (1, 0, 2) if matrices.shape[0] > max(matrices.shape[1], 1) else (0, 1, 2)
    result = matrices.permute(swap).emit("normalize", *affine, centre=centre, eps=float(eps))
    return result.permute(swap).reshape(*stored.shape).permute(inverse(order))


def _like_rows(x: Value) -> list[Result]:
    """For its normalised rows, and for one number of each."""
    order = (0, 1) if x.order.index(0) < x.order.index(1) else (1, 0)
    return [Result(x.shape, order=(*order, 2)), Result(x.shape[:2], order=order)]


def _normalize_gradient(call: Call, g: Value, *_: None) -> list[Value]:
    (x, weight, _bias), (_result, means, scales) = call.inputs, call.outputs
    centre = call.attributes["centre"]
    if not g.builder.tracking:  # the last input is for the fusion pass
        return g.builder.emit("normalize_backward", g, x, weight, means, scales, None, centre=centre)
    by_x, *parts = _by_composition(g.as_rows(), x.as_rows(), weight, call.attributes["eps"], centre)
    return [by_x.reshape(*x.shape), *[sum_over(part, (0,)).select(0, 0) for part in parts]]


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
    "normalize", results=lambda x, *_, **__: [*_like_rows(x), _like_rows(x)[1]], gradient=_normalize_gradient
)
define(
    "normalize_backward",
    results=lambda g, x, *_, **__: [_like_rows(x)[0], *[Result(x.shape[2:])] * 2],
    writes_anywhere=True,
)


def normalize_channels(
    x: Value, weight: Value | None, bias: Value | None, eps: float
) -> tuple[Value, Value, Value]:
    """Each channel of [groups, rows, channels] over its rows. Also gives the means and the variances."""
    means, variances = x.builder.emit("moments", x.detach())
    scales = 1.0 / (variances + eps).apply("sqrt")
    affine = [part and part.flatten() for part in (weight, bias)]
    # The last two inputs and the ReLU are for the fusion pass.
    return x.emit("batch_norm", means, scales, *affine, None, None, relu=False, eps=eps), means, variances


def _batch_norm_gradient(call: Call, g: Value) -> list[Value | None]:
    x, means, scales, weight, *_ = call.inputs
    if g.builder.tracking:
        by_x, *parts = _by_composition(g, x, weight, call.attributes["eps"], centre=True)
    else:
        by_x, *parts = g.builder.emit("batch_norm_backward", g, x, means, scales, weight)
    return [by_x, None, None, *[sum_over(part, range(part.rank - 1)).reshape(-1) for part in parts]]


define("batch_norm", gradient=_batch_norm_gradient)


def softmax(x: Value, axis: int, logarithm: bool = False) -> Value:
    return on_rows(x, axis, lambda rows: rows.emit("softmax", logarithm=logarithm))


def _softmax_gradient(call: Call, g: Value) -> list[Value]:
    (y,) = call.outputs
    if not g.builder.tracking:
        return g.builder.emit("softmax_backward", g, y, **call.attributes)
    if call.attributes["logarithm"]:
        return [g - y.apply("exp") * sum_over(g, (1,))]
    return [y * (g - sum_over(g * y, (1,)))]


define("softmax", gradient=_softmax_gradient)
