"""Sorting, order statistics and searches. A value's gradient goes to the position that it came from."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ...ir.graph import FLOAT
from ...ops.movement import concatenate, gather
from ...ops.ordering import Ranking, argsort, running_argmax, search
from ...ops.reductions import argmax, sum_over
from ...ops.value import Operand, Value, result_type
from .arithmetic import cast
from .scatters import as_vector
from .table import lowers, require


def _with_values(name: str, x: Value, dim: int, positions: Value, keepdim: bool = True) -> Any:
    pair = [gather(as_vector(x), dim, positions), positions]
    kept = pair if keepdim and x.rank else [each.select(dim, 0) for each in pair]
    return getattr(torch.return_types, name)(kept)


@lowers("sort")
def sort(x: Value, dim: int = -1, descending: bool = False, *, stable: bool | None = False) -> Any:
    return _with_values("sort", x, dim, argsort(as_vector(x), dim, descending))


lowers("argsort")(lambda x, *args, **kwargs: sort(x, *args, **kwargs).indices)
lowers("msort")(lambda x: sort(x, 0).values)


@lowers("topk")
def topk(x: Value, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    require(isinstance(k, int), "a tensor as k")
    ranking = Ranking.TOP if sorted else Ranking.TOP_UNSORTED
    return _with_values("topk", x, dim, argsort(as_vector(x), dim, largest, k, ranking))


@lowers("kthvalue")
def kthvalue(x: Value, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    require(isinstance(k, int), "a tensor as k")
    return _with_values("kthvalue", x, dim, argsort(as_vector(x), dim).narrow(dim, k - 1, 1), keepdim)


def _numbers(x: Value, dim: int) -> Value:
    """How many elements along the axis are not NaN."""
    return sum_over(x.apply("eq", x), [dim])


def _median(name: str, x: Value, dim: int | None = None, keepdim: bool = False) -> Any:
    require(x.size, "no elements")
    if dim is None:
        middle = _median(name, x.detach().reshape(x.size), 0).values
        if not x.tracked:
            return middle
        ties, axes = x.apply("eq", middle) + x.apply("ne", x) * middle.apply("ne", middle), range(x.rank)
        return middle.with_gradient_of((sum_over(ties.where(x, 0.0), axes) / sum_over(ties, axes)).reshape())
    vector = as_vector(x)
    length, numbers = vector.shape[dim], _numbers(vector, dim)
    if name == "median":  # the first NaN follows the numbers
        rank = (numbers < length).where(numbers, (length - 1) // 2)
    else:
        rank = ((numbers > 0).where(numbers, length) - 1).apply("floor_divide", 2)
    return _with_values(name, x, dim, gather(argsort(vector, dim), dim, rank), keepdim)


for _name in ("median", "nanmedian"):
    lowers(_name)(partial(_median, _name))


@lowers("mode")
def mode(x: Value, dim: int = -1, keepdim: bool = False) -> Any:
    """The end of the first longest run among the sorted values."""
    values, positions = sort(as_vector(x).detach().move(dim, -1))
    length = values.shape[-1]
    before = concatenate([values.narrow(-1, 0, 1), values.narrow(-1, 0, length - 1)], -1)
    places = x.builder.constant(torch.arange(length))
    starts = running_argmax(values.apply("ne", before).where(places, -places), -1)
    return _with_values(
        "mode", x, dim, gather(positions, -1, argmax(places - starts, -1)).move(-1, dim), keepdim
    )


def _quantile(
    skips_nan: bool,
    x: Value,
    q: Operand,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
) -> Value:
    require(not isinstance(q, Value) or q.known() is not None, "a level that varies")
    axes = range(x.rank) if dim is None or not x.rank else [dim % x.rank]
    values = sort(x.reshape(x.size) if dim is None or not x.rank else x.move(dim, -1)).values
    last, numbers = values.shape[-1] - 1.0, _numbers(values, -1) - 1.0
    ranks = (numbers * q).apply("maximum", 0.0) if skips_nan else (numbers < last).where(last, numbers * q)
    low, high = ranks.apply("floor"), -(-ranks).apply("floor")

    def at(rank: Value) -> Value:
        return gather(values, -1, rank.to(torch.int64))

    if interpolation in ("linear", "midpoint"):
        below, above, weight = (
            at(low),
            at(high),
            ranks - low if interpolation == "linear" else low.zeros() + 0.5,
        )
        result = (weight < 0.5).where(weight, weight - 1.0) * (above - below) + (weight < 0.5).where(
            below, above
        )
    else:
        result = at({"lower": low, "higher": high, "nearest": ranks.apply("round")}[interpolation])
    shape = [1 if axis in axes else n for axis, n in enumerate(x.shape) if keepdim or axis not in axes]
    return result.move(-1, 0).reshape(*(q.shape if isinstance(q, Value) else ()), *shape)


lowers("quantile")(partial(_quantile, False))
lowers("nanquantile")(partial(_quantile, True))


def _running(name: str, turned: Callable[[Value], Value], x: Value, dim: int) -> Any:
    return _with_values(name, x, dim, running_argmax(turned(as_vector(x).detach()), dim))


lowers("cummax")(partial(_running, "cummax", lambda x: x))
lowers("cummin")(partial(_running, "cummin", lambda x: -x if x.dtype == FLOAT else -1 - x.to(torch.int64)))


@lowers(torch.searchsorted)
def searchsorted(
    sorted_sequence: Value,
    input: Operand,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Value | None = None,
) -> Value:
    bounds = gather(sorted_sequence, -1, sorter) if sorter else sorted_sequence
    dtype = result_type((bounds, input))
    values = cast(input, dtype) if isinstance(input, Value) else bounds.builder.full((), input, dtype)
    positions = search(cast(bounds, dtype), values, right or side == "right")
    return positions.to(torch.int32) if out_int32 else positions


lowers(torch.bucketize)(lambda x, boundaries, **options: searchsorted(boundaries, x, **options))
