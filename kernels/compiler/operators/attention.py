"""Dense and sparse attention on [batch, head, position, dim]."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..value import Value, empty

if TYPE_CHECKING:
    from ..gradients import Gradients

_QUERY_PADDING = 16  # kPadding in attention.cpp


def _as_operand(x: Value) -> Value:
    repeats = any(stride == 0 and length > 1 for length, stride in zip(x.shape, x.view.strides, strict=True))
    return x.clone() if repeats else x.with_adjacent_columns()


def _output(q: Value, v: Value) -> Value:
    """Stored position by position, so that merging the heads afterwards copies nothing."""
    batch, heads, queries, _ = q.shape
    return empty(q.graph, (batch, queries, heads, v.shape[3])).transpose(1, 2)


def _by_key(x: Value | None, shape: tuple[int, ...]) -> Value | None:
    """[..., query, key] as the operator reads it, transposed before it is broadcast."""
    if x is None:
        return None
    pairs = x.expand((*x.shape[:-2], *shape[2:])).transpose().with_adjacent_columns()
    return pairs.expand((*shape[:2], shape[3], shape[2]))


def dense_attention(
    q: Value,
    k: Value,
    v: Value,
    scale: float,
    *,
    mask: Value | None,
    dropout: Value | None,
    causal: bool,
    empty_is_zero: bool,
) -> Value:
    """`mask` is added to the scores and gets no gradient; `dropout` multiplies the weights."""
    graph = q.graph
    q, k, v = map(_as_operand, (q, k, v))
    pairs = (*q.shape[:3], k.shape[2])
    mask, dropout = _by_key(mask, pairs), _by_key(dropout, pairs)
    result = _output(q, v)
    weights = empty(graph, (*pairs[:2], pairs[3] * -(-pairs[2] // _QUERY_PADDING) * _QUERY_PADDING))
    settings = (causal, empty_is_zero), (scale,)
    graph.emit("attention", (q, k, v, mask, dropout), (result, weights), *settings)

    def backward(gradients: Gradients, g: Value) -> None:
        inputs = q, k, v, dropout, weights, g.with_adjacent_columns()
        graph.emit("attention_backward", inputs, tuple(map(gradients.destination, (q, k, v))), *settings)

    graph.differentiate_with(backward, (q, k, v), (result,))
    return result


def sparse_attention(q: Value, k: Value, v: Value, pattern: Any, bias: Value | None, scale: float) -> Value:
    graph = q.graph
    q, k, v = map(_as_operand, (q, k, v))
    bias = bias and bias.expand((q.shape[1], pattern.pair_count)).with_adjacent_columns()
    result, weights = _output(q, v), empty(graph, (*q.shape[:2], pattern.pair_count))
    settings = (len(graph.patterns),), (scale,)
    graph.patterns.append(pattern)
    graph.emit("sparse_attention", (q, k, v, bias), (result, weights), *settings)

    def backward(gradients: Gradients, g: Value) -> None:
        inputs = q, k, v, weights, g.with_adjacent_columns()
        bias_gradient = empty(graph, bias.shape) if bias and bias.tracked else None
        outputs = *map(gradients.destination, (q, k, v)), bias_gradient
        graph.emit("sparse_attention_backward", inputs, outputs, *settings)
        if bias_gradient:
            gradients.add(bias, bias_gradient)

    graph.differentiate_with(backward, (q, k, v, bias), (result,))
    return result
