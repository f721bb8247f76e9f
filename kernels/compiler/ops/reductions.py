"""Sums and maxima along axes. Results keep the reduced axes, with length 1."""

from collections.abc import Sequence
from math import inf, prod

import torch

from ..ir.graph import FLOAT
from ..ir.strides import inverse
from .table import Result, define
from .value import Call, Value


def _sum_results(x: Value) -> list[Result]:
    return [Result((x.shape[0], *x.shape[2:]))]


def _sum_gradient(call: Call, g: Value) -> list[Value]:
    return [g.unsqueeze(1).expand(call.inputs[0].shape)]


def _cumsum_gradient(call: Call, g: Value) -> list[Value]:
    return g.builder.emit("cumsum", g, reverse=not call.attributes["reverse"])


define("sum_rows", _sum_results, _sum_gradient)
define("sum_columns", _sum_results, _sum_gradient)
define("cumsum", lambda x, reverse: [Result(x.shape, x.dtype)], _cumsum_gradient)
define("argmax", lambda x: [Result(x.shape[:1], torch.int64)])


def sum_over(x: Value, axes: Sequence[int]) -> Value:
    """Floats, or else 64-bit integers."""
    axes = [axis % x.rank for axis in axes if x.shape[axis] != 1]
    if not axes:
        return x if x.dtype == FLOAT else x.to(torch.int64)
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
    if x.dtype == FLOAT or (x.dtype == torch.bool and length <= 2**24) or not length:  # exact for such counts
        kept = (inner,) if inner != 1 else ()
        source = (x if length else x.to(FLOAT)).reshape(outer, length, *kept)
        sums = x.builder.emit("sum_columns" if kept else "sum_rows", source)[0]
        sums = sums if x.dtype == FLOAT else sums.to(torch.int64)
    else:
        sums = cumsum(x.reshape(outer, length, inner), 1).select(1, -1)
    return sums.reshape(*x.shape[:start], *[1] * (end - start), *x.shape[end:])


def mean_over(x: Value, axes: Sequence[int]) -> Value:
    count = prod(x.shape[axis] for axis in axes)
    return sum_over(x, axes) * (1.0 / count if count else inf)


def cumsum(x: Value, axis: int) -> Value:
    """Floats, or else 64-bit integers."""
    order = x.order
    stored, place = (x if x.dtype == FLOAT else x.to(torch.int64)).permute(order), order.index(axis % x.rank)
    source = stored.reshape(prod(stored.shape[:place]), x.shape[axis], prod(stored.shape[place + 1 :]))
    return x.builder.emit("cumsum", source, reverse=False)[0].reshape(*stored.shape).permute(inverse(order))


def argmax(x: Value, axis: int) -> Value:
    last = x.detach().move(axis, -1)
    (positions,) = x.builder.emit("argmax", last.reshape(-1, x.shape[axis]))
    return positions.reshape(*last.shape[:-1], 1).move(-1, axis)
