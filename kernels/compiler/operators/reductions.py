"""Sums and maxima along axes. Results keep the reduced axes, with length 1."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import TYPE_CHECKING

import torch

from ..layout import inverse
from ..value import FLOAT, Value, empty

if TYPE_CHECKING:
    from ..gradients import Gradients


def sum_over(x: Value, axes: Sequence[int]) -> Value:
    axes = [axis % x.rank for axis in axes if x.shape[axis] > 1]
    if not axes:
        return x
    order = x.order
    stored = x.permute(order)
    reduced = [order[place] in axes for place in range(x.rank)]
    # Adjacent axes go in one pass, the innermost first: the sum over the batch then comes last.
    end = max(place for place in range(x.rank) if reduced[place]) + 1
    start = end - 1
    while start > 0 and (reduced[start - 1] or stored.shape[start - 1] == 1):
        start -= 1
    partial = _sum_span(stored, start, end).permute(inverse(order))
    return sum_over(partial, axes)


def _sum_span(x: Value, start: int, end: int) -> Value:
    outer, length, inner = prod(x.shape[:start]), prod(x.shape[start:end]), prod(x.shape[end:])
    kept = (inner,) if inner > 1 else ()
    source = x.reshape(outer, length, *kept).with_adjacent_columns()
    sums = empty(x.graph, (outer, *kept), FLOAT if x.dtype.is_floating_point else torch.int64)
    x.graph.emit("sum_columns" if kept else "sum_rows", (source,), (sums,))

    def backward(gradients: Gradients, g: Value) -> None:
        gradients.add(source, g.unsqueeze(1).expand(source.shape))

    x.graph.differentiate_with(backward, (source,), (sums,))
    if sums.dtype != FLOAT:
        sums = sums.apply("exact")
    return sums.reshape(*x.shape[:start], *[1] * (end - start), *x.shape[end:])


def mean_over(x: Value, axes: Sequence[int]) -> Value:
    return sum_over(x, axes) * (1.0 / prod(x.shape[axis] for axis in axes))


def argmax(x: Value, axis: int) -> Value:
    last = x.detach().move(axis, -1)
    rows = last.reshape(-1, x.shape[axis])
    positions = empty(x.graph, rows.shape[:1], torch.int64)
    x.graph.emit("argmax", (rows,), (positions,))
    return positions.reshape(*last.shape[:-1], 1).move(-1, axis)
