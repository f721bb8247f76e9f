"""Sorting, order statistics and searches. A value's gradient goes to the position that it came from."""

from functools import partial
from typing import Any

import torch

from ...ops.movement import gather
from ...ops.ordering import Ranking, argsort, extreme_position, running_position, search
from ...ops.reductions import sum_of, sum_over
from ...ops.scans import preceding
from ...ops.value import Operand, Value, result_type
from .arithmetic import cast
from .rules import lowers, require


def with_values(name: str, x: Value, dim: int, positions: Value, keepdim: bool = True) -> Any:
    pair = [gather(x.atleast_1d(), dim, positions), positions]
    kept = pair if keepdim and x.rank else [each.select(dim, 0) for each in pair]
    return getattr(torch.return_types, name)(kept)


@lowers("sort")
def sort(x: Value, dim: int = -1, descending: bool = False, *, stable: bool | None = False) -> Any:
    return with_values("sort", x, dim, argsort(x.atleast_1d(), dim, descending))


lowers("argsort")(lambda x, *args, **kwargs: sort(x, *args, **kwargs).indices)
lowers("msort")(lambda x: sort(x, 0).values)


@lowers("topk")
def topk(x: Value, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    require(isinstance(k, int), "a tensor as k")
    ranking = Ranking.TOP if sorted else Ranking.TOP_UNSORTED
    return with_values("topk", x, dim, argsort(x.atleast_1d(), dim, largest, k, ranking))


@lowers("kthvalue")
def kthvalue(x: Value, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    require(isinstance(k, int), "a tensor as k")
    return with_values("kthvalue", x, dim, argsort(x.atleast_1d(), dim).narrow(dim, k - 1, 1), keepdim)


def _numbers(x: Value, dim: int) -> Value:
    """How many elements along the axis are not NaN."""
    return sum_over(x.apply("eq", x), [dim])


def _median(name: str, x: Value, dim: int | None = None, keepdim: bool = False) -> Any:
    require(x.size, "no elements")
    if dim is None:
        middle = _median(name, x.detach().reshape(x.size), 0).values
        if not x.tracked:
            return middle
        ties = x.apply("eq", middle) + x.is_nan() * middle.is_nan()
        return middle.with_gradient_of(sum_of(ties.where(x, 0.0)) / sum_of(ties))
    vector = x.atleast_1d()
    length, numbers = vector.shape[dim], _numbers(vector, dim)
    if name == "median":  # the first NaN follows the numbers
        rank = (numbers < length).where(numbers, (length - 1) // 2)
    else:
        rank = ((numbers > 0).where(numbers, length) - 1).apply("floor_divide", 2)
    return with_values(name, x, dim, gather(argsort(vector, dim), dim, rank), keepdim)


for _name in ("median", "nanmedian"):
    lowers(_name)(partial(_median, _name))


@lowers("mode")
def mode(x: Value, dim: int = -1, keepdim: bool = False) -> Any:
    """The end of the first longest run among the sorted values."""
    values, positions = sort(x.atleast_1d().detach().move(dim, -1))
    places = x.builder.constant(torch.arange(values.shape[-1]))
    starts = running_position(values.apply("ne", preceding(values, -1)).where(places, -places), -1)
    ends = gather(positions, -1, extreme_position(places - starts, -1))
    return with_values("mode", x, dim, ends.move(-1, dim), keepdim)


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
    values = sort(x.flatten() if dim is None or not x.rank else x.move(dim, -1)).values
    last, numbers = values.shape[-1] - 1.0, _numbers(values, -1) - 1.0
    ranks = (numbers * q).apply("maximum", 0.0) if skips_nan else (numbers < last).where(last, numbers * q)
    low, high = ranks.apply("floor"), -(-ranks).apply("floor")

    def at(rank: Value) -> Value:
        return gather(values, -1, rank.to(torch.int64))

    if interpolation in ("linear", "midpoint"):
        below, above = at(low), at(high)
        weight = ranks - low if interpolation == "linear" else low.zeros() + 0.5
        early = weight < 0.5
        result = early.where(weight, weight - 1.0) * (above - below) + early.where(below, above)
    else:
        result = at({"lower": low, "higher": high, "nearest": ranks.apply("round")}[interpolation])
    shape = [1 if axis in axes else n for axis, n in enumerate(x.shape) if keepdim or axis not in axes]
    return result.move(-1, 0).reshape(*(q.shape if isinstance(q, Value) else ()), *shape)


lowers("quantile")(partial(_quantile, False))
lowers("nanquantile")(partial(_quantile, True))


def _running(name: str, x: Value, dim: int) -> Any:
    return with_values(name, x, dim, running_position(x.atleast_1d(), dim, name == "cummax"))


for _name in ("cummax", "cummin"):
    lowers(_name)(partial(_running, _name))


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
