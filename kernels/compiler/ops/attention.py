"""Dense and sparse attention on [batch, head, position, dim]."""

from math import prod
from typing import Any

from ..ir.strides import Shape
from .operators import Result, define
from .value import Call, Value

_QUERY_PADDING = 16  # kPadding in attention.cpp
_ONCE = "the gradient of attention cannot be differentiated again"


def _output(q: Value, v: Value) -> Result:
    """Stored position by position, as in PyTorch, so that merging the heads afterwards copies nothing."""
    return Result((*q.shape[:3], v.shape[3]), order=(0, 2, 1, 3))


def _gradients(*inputs: Value, **_: Any) -> list[Result]:
    """Laid out like q, k and v, if those have adjacent columns."""
    return [Result(x.shape, order=x.order if x.order[3] == 3 else None) for x in inputs[:3]]


def dense_attention(
    q: Value, k: Value, v: Value, scale: float, mask: Value | None, dropout: Value | None, **settings: bool
) -> Value:
    """`mask` is added to the scores and gets no gradient; `dropout` multiplies the weights.

    The settings are `causal`, then `empty_is_zero`.
    """
    by_key = (x and x.expand((*q.shape[:3], k.shape[2])).transpose() for x in (mask, dropout))
    return q.emit("attention", k, v, *by_key, **settings, scale=float(scale))


def _dense_results(q: Value, k: Value, v: Value, *_: Any, **__: Any) -> list[Result]:
    padded = -(-q.shape[2] // _QUERY_PADDING) * _QUERY_PADDING
    return [_output(q, v), Result((*q.shape[:2], k.shape[2] * padded))]


def _dense_gradient(call: Call, g: Value, _: None) -> list[Value]:
    (q, k, v, _mask, dropout), (output, weights) = call.inputs, call.outputs
    return g.builder.emit("attention_backward", q, k, v, dropout, weights, g, output, **call.attributes)


def _dense_flops(q: Shape, k: Shape, v: Shape, *_: Shape) -> int:
    """Causal attention counts as dense."""
    return 2 * prod(q[:3]) * k[2] * (q[3] + v[3])


define("attention", results=_dense_results, gradient=_dense_gradient, products=_dense_flops)
define(
    "attention_backward",
    results=_gradients,
    gradient=_ONCE,
    products=lambda *shapes: 2 * _dense_flops(*shapes),
    writes_anywhere=True,
)


def sparse_attention(
    q: Value,
    k: Value,
    v: Value,
    pattern: Any,
    bias: Value | None,
    seeds: Value | None,
    scale: float,
    dropout_p: float,
) -> Value:
    pairs, number = (q.shape[1], pattern.pair_count), len(q.builder.patterns)
    q.builder.patterns.append(pattern)
    settings = {"pattern": number, "scale": float(scale), "dropout_p": float(dropout_p), "pairs": pairs}
    return q.emit("sparse_attention", k, v, bias and bias.expand(pairs), seeds, **settings)


def _sparse_gradient(call: Call, g: Value, _: None) -> list[Value]:
    q, k, v, bias, seeds = call.inputs
    settings = call.attributes | {"pairs": bias.shape if bias and bias.tracked else None}
    return g.builder.emit("sparse_attention_backward", q, k, v, seeds, call.outputs[1], g, **settings)


define(
    "sparse_attention",
    results=lambda q, k, v, *_, pairs, **__: [_output(q, v), Result((q.shape[0], *pairs))],
    gradient=_sparse_gradient,
    products=lambda q, k, v, bias, seeds, output, weights: 2 * prod(weights) * (q[3] + v[3]),
)
define(
    "sparse_attention_backward",
    results=lambda *inputs, pairs, **_: [*_gradients(*inputs), pairs and Result(pairs)],
    gradient=_ONCE,
    products=lambda q, k, v, seeds, weights, *_: 4 * prod(weights) * (q[3] + v[3]),
    writes_anywhere=True,
)
