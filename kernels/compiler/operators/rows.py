"""Operators that work along one axis: normalisation and softmax."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from ..layout import inverse
from ..value import Value, empty

if TYPE_CHECKING:
    from ..gradients import Gradients


def _along(x: Value, axis: int, operator: Callable[[Value], Value]) -> Value:
    axis %= x.rank
    order = (*(other for other in x.order if other != axis), axis)
    stored = x.permute(order)
    rows = stored.reshape(-1, x.shape[axis]).with_adjacent_columns()
    return operator(rows).reshape(*stored.shape).permute(inverse(order))


def normalize(x: Value, weight: Value | None, bias: Value | None, eps: float, centre: bool) -> Value:
    """Layer normalisation over the last axis, or without `centre` RMS normalisation."""
    graph = x.graph
    weight, bias = (part and part.reshape(-1).with_adjacent_columns() for part in (weight, bias))

    def operator(rows: Value) -> Value:
        result, means, scales = (
            empty(graph, rows.shape),
            empty(graph, rows.shape[:1]),
            empty(graph, rows.shape[:1]),
        )
        graph.emit("normalize", (rows, weight, bias), (result, means, scales), (centre,), (eps,))

        def backward(gradients: Gradients, g: Value) -> None:
            outputs = empty(graph, rows.shape), empty(graph, rows.shape[1:]), empty(graph, rows.shape[1:])
            inputs = g.with_adjacent_columns(), rows, weight, means, scales
            graph.emit("normalize_backward", inputs, outputs, (centre,))
            for value, gradient in zip((rows, weight, bias), outputs, strict=True):
                gradients.add(value, gradient)

        graph.differentiate_with(backward, (rows, weight, bias), (result,))
        return result

    return _along(x, -1, operator)


def softmax(x: Value, axis: int, logarithm: bool = False) -> Value:
    graph = x.graph

    def operator(rows: Value) -> Value:
        result = empty(graph, rows.shape)
        graph.emit("softmax", (rows,), (result,), (logarithm,))

        def backward(gradients: Gradients, g: Value) -> None:
            gradient = empty(graph, rows.shape)
            graph.emit("softmax_backward", (g.with_adjacent_columns(), result), (gradient,), (logarithm,))
            gradients.add(rows, gradient)

        graph.differentiate_with(backward, (rows,), (result,))
        return result

    return _along(x, axis, operator)
