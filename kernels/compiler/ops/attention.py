"""Dense and sparse attention on [batch, head, position, dim]."""

from math import prod
from typing import Any

from ..ir.strides import Shape
from .table import Result, define, like
from .value import Call, Value

_QUERY_PADDING = 16  # kPadding in attention.cpp
_ONCE = "the gradient of attention cannot be differentiated again"


def _output(q: Value, v: Value) -> Result:
    """Stored position by position, as in PyTorch, so that merging the heads afterwards copies nothing."""
    return Result((*q.shape[:3], v.shape[3]), order=(0, 2, 1, 3))


def _gradients(*operands: Value) -> list[Result]:
    """Laid out like the operands, if those have adjacent columns."""
    return [like(x) if x.order[3] == 3 else Result(x.shape) for x in operands]


def dense_attention(
    q: Value, k: Value, v: Value, scale: float, mask: Value | None, dropout: Value | None, **settings: bool
) -> Value:
    """`mask` is added to the scores and gets no gradient; `dropout` multiplies the weights.

    The settings are `causal`, then `empty_is_zero`.
    """
    by_key = (x and x.expand((*q.shape[:3], k.shape[2])).transpose() for x in (mask, dropout))
    return q.builder.emit("attention", q, k, v, *by_key, **settings, scale=float(scale))[0]


def _dense_results(q: Value, k: Value, v: Value, *_: Any, **__: Any) -> list[Result]:
    padded = -(-q.shape[2] // _QUERY_PADDING) * _QUERY_PADDING
    return [_output(q, v), Result((*q.shape[:2], k.shape[2] * padded))]


def _dense_gradient(call: Call, g: Value, _: None) -> list[Value]:
    q, k, v, _mask, dropout = call.inputs
    return g.builder.emit("attention_backward", q, k, v, dropout, call.outputs[1], g, **call.attributes)


def _dense_flops(q: Shape, k: Shape, v: Shape, *_: Shape) -> int:
    """Causal attention counts as dense."""
    return 2 * prod(q[:3]) * k[2] * (q[3] + v[3])


define("attention", _dense_results, _dense_gradient, _dense_flops)
define(
    "attention_backward",
    lambda q, k, v, *_, **__: _gradients(q, k, v),
    _ONCE,
    lambda *shapes: 2 * _dense_flops(*shapes),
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
    pairs, patterns = (q.shape[1], pattern.pair_count), q.builder.patterns
    patterns.append(pattern)
    settings = {
        "pattern": len(patterns) - 1,
        "scale": float(scale),
        "dropout_p": float(dropout_p),
        "pairs": pairs,
    }
    return q.builder.emit("sparse_attention", q, k, v, bias and bias.expand(pairs), seeds, **settings)[0]


def _sparse_gradient(call: Call, g: Value, _: None) -> list[Value]:
    q, k, v, bias, seeds = call.inputs
    settings = call.attributes | {"pairs": bias.shape if bias and bias.tracked else None}
    return g.builder.emit("sparse_attention_backward", q, k, v, seeds, call.outputs[1], g, **settings)


define(
    "sparse_attention",
    lambda q, k, v, bias, seeds, pairs, **_: [_output(q, v), Result((q.shape[0], *pairs))],
    _sparse_gradient,
    lambda q, k, v, bias, seeds, output, weights: 2 * prod(weights) * (q[3] + v[3]),
)
define(
    "sparse_attention_backward",
    lambda q, k, v, *_, pairs, **__: [*_gradients(q, k, v), pairs and Result(pairs)],
    _ONCE,
    lambda q, k, v, seeds, weights, *_: 4 * prod(weights) * (q[3] + v[3]),
    writes_anywhere=True,
)
