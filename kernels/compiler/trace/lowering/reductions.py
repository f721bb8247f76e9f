"""Sums, means, extremes and norms."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ir.graph import FLOAT
from ...ir.strides import broadcast_shape
from ...ops.movement import gather
from ...ops.ordering import extreme_position
from ...ops.reductions import mean_over, sum_over
from ...ops.value import Value, apply
from .arithmetic import in_type, power, truth
from .bounds import clamp
from .rules import lowers, require, require_float32
from .sorting import with_values

Dims = int | Sequence[int] | None


def _axes(x: Value, dim: Dims) -> list[int]:
    if x.rank == 0:
        return []
    axes = [dim] if isinstance(dim, int) else dim or range(x.rank)
    return sorted(axis % x.rank for axis in axes)


def _reduce(
    operator: Callable[[Value, list[int]], Value],
    x: Value,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    axis: Dims = None,
    keepdims: bool = False,
) -> Value:
    axes = _axes(x, dim if axis is None else axis)
    result = in_type(lambda x: operator(x, axes), x, dtype)
    kept = [n for axis, n in enumerate(result.shape) if keepdim or keepdims or axis not in axes]
    return result.reshape(*kept)


def _extremes(largest: bool, x: Value, axes: list[int], nan_wins: bool = False) -> Value:
    """The largest or the smallest. Ties share the gradient evenly."""
    result = x.detach()
    for axis in axes:
        result = gather(result, axis, extreme_position(result, axis, largest))
    if not x.tracked:
        return result
    winners = x.apply("eq", result) + x.is_nan() if nan_wins else x.apply("eq", result)
    sums = sum_over(winners.where(x, 0.0) if nan_wins else winners * x, axes)
    return result.with_gradient_of(sums / sum_over(winners.to(FLOAT), axes))


_largest, _smallest = partial(_extremes, True), partial(_extremes, False)


def _log_sum_exp(x: Value, axes: list[int]) -> Value:
    largest = _largest(x.detach(), axes)
    shift = (largest.apply("abs") < math.inf).where(largest, 0.0)
    return sum_over((x - shift).apply("exp"), axes).apply("log") + shift


def _sum_of_numbers(x: Value, axes: list[int]) -> Value:
    return sum_over(x.apply("eq", x).where(x, False), axes)


_OPERATORS: dict[tuple[Any, ...], Callable[[Value, list[int]], Value]] = {
    ("sum",): sum_over,
    ("mean",): mean_over,
    ("amax",): _largest,
    ("amin",): _smallest,
    ("nansum",): _sum_of_numbers,
    ("nanmean",): lambda x, axes: _sum_of_numbers(x, axes) / sum_over(x.apply("eq", x), axes),
    ("count_nonzero",): lambda x, axes: sum_over(truth(x), axes),
    ("logsumexp", torch.special.logsumexp): _log_sum_exp,
    ("any", "_is_any_true"): lambda x, axes: truth(sum_over(truth(x), axes)),
    ("all", "_is_all_true"): lambda x, axes: sum_over(x.apply("eq", 0), axes).apply("eq", 0),
}
for _targets, _operator in _OPERATORS.items():
    lowers(*_targets)(partial(_reduce, _operator))


@lowers("aminmax")
def both_extremes(x: Value, *, dim: int | None = None, keepdim: bool = False) -> Any:
    pair: Any = [_reduce(extreme, x, dim, keepdim) for extreme in (_smallest, _largest)]
    return torch.return_types.aminmax(pair)


def _position(largest: bool, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    if dim is None or not x.rank:
        return _position(largest, x.flatten(), 0).reshape(*[1] * (x.rank if keepdim else 0))
    positions = extreme_position(x, dim, largest)
    return positions if keepdim else positions.select(dim, 0)


def _extreme(largest: bool, x: Value, dim: int | Value | None = None, keepdim: bool = False) -> Any:
    if isinstance(dim, Value):
        return apply("maximum" if largest else "minimum", x, dim)
    if dim is None:
        return _reduce(partial(_extremes, largest, nan_wins=True), x)
    positions = extreme_position(x.atleast_1d(), dim, largest)
    return with_values("max" if largest else "min", x, dim, positions, keepdim)


lowers("argmax")(partial(_position, True))
lowers("argmin")(partial(_position, False))
lowers("max")(partial(_extreme, True))
lowers("min")(partial(_extreme, False))


def _spread(
    root: bool,
    x: Value,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Value:
    if isinstance(dim, bool):
        dim, unbiased = None, dim

    def operator(x: Value, axes: list[int]) -> Value:
        centred = x - mean_over(x, axes)
        count = math.prod(x.shape[axis] for axis in axes) - (unbiased if correction is None else correction)
        # PyTorch sums in double precision. Here, where the squares overflow, they are scaled down.
        scale = (sum_over(centred * centred, axes) < math.inf).where(1.0, 2.0**-64)
        scaled = centred * scale
        variance = sum_over(scaled * scaled, axes) / max(count, 0)
        return (_root(variance) if root else variance / scale) / scale

    return _reduce(operator, x, dim, keepdim)


def _root(x: Value, degree: float = 2) -> Value:
    """With a gradient of zero at zero, as norms have in PyTorch."""
    zero = x.apply("eq", 0.0)
    return zero.where(0.0, power(zero.where(1.0, x), 1 / degree))


lowers("var")(partial(_spread, False))
lowers("std")(partial(_spread, True))


def _with_mean(
    root: bool, x: Value, dim: Any = None, unbiased: bool = True, keepdim: bool = False, **named: Any
) -> tuple[Value, Value]:
    mean = _reduce(mean_over, x, None if isinstance(dim, bool) else dim, keepdim)
    return _spread(root, x, dim, unbiased, keepdim, **named), mean


lowers("var_mean")(partial(_with_mean, False))
lowers("std_mean")(partial(_with_mean, True))


@lowers(torch.linalg.vector_norm)
def vector_norm(
    x: Value, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> Value:
    require_float32(dtype)
    sizes = x.apply("abs")
    if ord == 0:
        return _reduce(sum_over, truth(x).to(FLOAT), dim, keepdim)
    if ord in (1, math.inf, -math.inf):
        operator = sum_over if ord == 1 else partial(_extremes, ord > 0, nan_wins=True)
        return _reduce(operator, sizes, dim, keepdim)
    if ord < 1:  # a zero then has an infinite slope, which PyTorch takes as none
        zero = x.apply("eq", 0.0)
        terms = zero.where(0.0 if ord > 0 else math.inf, power(zero.where(1.0, sizes), ord))
    else:
        terms = x * x if ord == 2 else power(sizes, ord)
    return _root(_reduce(sum_over, terms, dim, keepdim), ord)


@lowers(torch.norm, Tensor.norm)
def norm(x: Value, p: Any = "fro", dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Value:
    require(p != "nuc", "the nuclear norm")
    return vector_norm(x, 2 if p in ("fro", None) else p, dim, keepdim, dtype=dtype)


@lowers(torch.linalg.norm)
def linalg_norm(x: Value, ord: Any = None, dim: Dims = None, keepdim: bool = False) -> Value:
    require(ord in (None, "fro") or len(_axes(x, dim)) == 1, f"the matrix norm of order {ord}")
    return norm(x, ord, dim, keepdim)


@lowers(F.normalize)
def normalize(x: Value, p: float = 2.0, dim: Dims = 1, eps: float = 1e-12) -> Value:
    return x / clamp(vector_norm(x, p, dim, keepdim=True), eps)


@lowers("renorm")
def renormalize(x: Value, p: float, dim: int, maxnorm: float) -> Value:
    lengths = vector_norm(x, p, [axis for axis in range(x.rank) if axis != dim % x.rank], keepdim=True)
    return x * (lengths > maxnorm).where(maxnorm / (lengths + 1e-7), 1.0)


@lowers(F.cosine_similarity)
def cosine_similarity(x1: Value, x2: Value, dim: int = 1, eps: float = 1e-8) -> Value:
    def unit(x: Value) -> Value:
        length = vector_norm(x, 2, dim, keepdim=True)
        return x / length.apply("maximum", eps).with_gradient_of(length)  # autograd does not see this bound

    first, second = (unit(x.expand(broadcast_shape(x1.shape, x2.shape))) for x in (x1, x2))
    return _reduce(sum_over, first * second, dim)
