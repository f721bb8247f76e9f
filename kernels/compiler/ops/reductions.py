"""Sums along axes. Results keep the reduced axes, with length 1."""

from collections.abc import Sequence
from math import inf, prod

import torch

from ..ir.graph import FLOAT
from ..ir.strides import inverse
from .operators import define
from .value import Value

for _name in ("sum_rows", "sum_columns"):
    define(_name, gradient=lambda call, g: [g.unsqueeze(1).expand(call.inputs[0].shape)])


def sum_over(x: Value, axes: Sequence[int]) -> Value:
    """Floats, or else 64-bit integers."""
    axes = [axis % x.rank for axis in axes if x.shape[axis] != 1]
    if not axes:
        return x.widened()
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
        sums = source.emit("sum_columns" if kept else "sum_rows")
        sums = sums if x.dtype == FLOAT else sums.to(torch.int64)
    else:
        sums = cumsum(x.reshape(outer, length, inner), 1).select(1, -1)
    return sums.reshape(*x.shape[:start], *[1] * (end - start), *x.shape[end:])


def sum_of(x: Value) -> Value:
    """Of all its elements, without axes."""
    return sum_over(x, range(x.rank)).reshape()


def mean_over(x: Value, axes: Sequence[int]) -> Value:
    count = prod(x.shape[axis] for axis in axes)
    return sum_over(x, axes) * (1.0 / count if count else inf)


def scan(op: str, axis: int, *operands: Value) -> Value:
    """Runs forwards along that axis of operands of one shape. The result is laid out like the last."""
    order = operands[-1].order
    shape, place = operands[-1].permute(order).shape, order.index(axis % len(order))
    folded = prod(shape[:place]), shape[place], prod(shape[place + 1 :])
    first, *others = [x.permute(order).reshape(*folded) for x in operands]
    return first.emit(op, *others, reverse=False).reshape(*shape).permute(inverse(order))


def cumsum(x: Value, axis: int) -> Value:
    """Floats, or else 64-bit integers."""
    return scan("cumsum", axis, x.widened())


define("cumsum", gradient=lambda call, g: [g.emit("cumsum", reverse=not call.attributes["reverse"])])
