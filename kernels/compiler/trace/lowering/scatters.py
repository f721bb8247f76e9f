"""Writes along one axis by an index, with any reduction, and writes to a view that leave the input alone."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...ir.graph import FLOAT
from ...ops.movement import Lines, lookup, replaced, sum_by_index, updated
from ...ops.scatter import Combination, counts, extremes, filled, scatter, unchanged
from ...ops.value import Operand, Value
from .arithmetic import cast
from .rules import lowers, require


def as_entries(values: Operand, like: Value) -> Value:
    """In the type of the tensor that they are written to."""
    if isinstance(values, Value):
        return cast(values, like.dtype)
    kind = float if like.dtype == FLOAT else bool if like.dtype == torch.bool else int
    return like.builder.full((), kind(values), like.dtype)


def _shared_extremes(base: Value, index: Value, entries: Value, largest: bool, include_self: bool) -> Value:
    """Ties share the gradient. As in autograd, an equal base counts among them even if it was left out."""
    result = extremes(base, index, entries, largest, include_self)
    if not (base.tracked or entries.tracked):
        return result
    kept, winning = base.apply("eq", result), entries.apply("eq", lookup(result, index))
    ties = scatter(kept.to(FLOAT), index, winning.to(FLOAT), Combination.ADD)
    own = kept * (base if include_self else filled(base, index, 0.0))
    return result.with_gradient_of(scatter(own, index, winning * entries, Combination.ADD) / ties)


def reduced_into(base: Value, index: Value, entries: Value, reduce: str, include_self: bool = True) -> Value:
    """As torch.scatter_reduce, on operands that are folded for the kernels."""
    if reduce == "replace":
        return scatter(base, index, entries)
    dtype, base, entries = base.dtype, base.widened(), entries.widened()
    if reduce in ("amax", "amin"):
        return cast(_shared_extremes(base, index, entries, reduce == "amax", include_self), dtype)
    how = {"sum": Combination.ADD, "mean": Combination.ADD, "prod": Combination.MULTIPLY}[reduce]
    start = base if include_self else filled(base, index, int(reduce == "prod"))
    result = cast(scatter(start, index, entries, how), dtype)
    if reduce != "mean":
        return result
    require(dtype in (FLOAT, torch.int32, torch.int64), f"a mean in {dtype}")
    terms = (counts(index, base.shape[1]) + float(include_self)).apply("maximum", 1.0)
    return result / terms if dtype == FLOAT else result.apply("floor_divide", terms.to(dtype))


@lowers("scatter_reduce")
def scatter_reduce(
    x: Value, dim: int, index: Value, src: Operand, reduce: str, *, include_self: bool = True
) -> Value:
    whole, entries = x.atleast_1d().contiguous(), as_entries(src, x)
    if not index.size:  # it may then have any shape
        return unchanged(x, entries)
    index = index.atleast_1d()
    lines = Lines(index, dim)
    entries = entries.narrow(dim, 0, index.shape[dim]) if entries.rank else entries.expand(index.shape)
    entries = lines.fold(entries)
    if reduce == "sum" and x.dtype == FLOAT and x.is_known_zero():
        table = sum_by_index(entries, lines.index, whole.shape[dim])
    else:
        table = reduced_into(lines.fold(whole), lines.index, entries, reduce, include_self)
    return updated(whole, lines.reached(whole), lines.unfold(table)).reshape(*x.shape)


lowers("scatter_add")(lambda x, dim, index, src: scatter_reduce(x, dim, index, src, "sum"))


@lowers("scatter")
def scatter_along(
    x: Value, dim: int, index: Value, src: Any = None, *, value: Any = None, reduce: str | None = None
) -> Value:
    name = {None: "replace", "add": "sum", "multiply": "prod"}[reduce]
    return scatter_reduce(x, dim, index, value if src is None else src, name)


@lowers("index_reduce")
def index_reduce(
    x: Value, dim: int, index: Value, source: Value, reduce: str, *, include_self: bool = True
) -> Value:
    source = source.atleast_1d()
    spread = index.along(dim, source.rank).expand(source.shape)
    return scatter_reduce(x, dim, spread, source, reduce, include_self=include_self)


lowers("index_copy")(lambda x, dim, index, source: index_reduce(x, dim, index, source, "replace"))


@lowers("index_add")
def index_add(x: Value, dim: int, index: Value, source: Value, *, alpha: float = 1) -> Value:
    return index_reduce(x, dim, index, source if alpha == 1 else source * as_entries(alpha, x), "sum")


def _into_view(view: Callable[..., Tensor], x: Value, src: Value, *args: Any, **kwargs: Any) -> Value:
    whole, place = x.contiguous(), view(torch.empty(x.shape, dtype=torch.bool), *args, **kwargs)
    part = whole.restrided(tuple(place.shape), place.stride(), int(place.storage_offset()))
    return replaced(whole, part, cast(src, x.dtype))


def _sliced(
    x: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    return x[(slice(None),) * (dim % x.ndim) + (slice(start, end, step),)]


lowers("slice_scatter")(partial(_into_view, _sliced))
lowers("select_scatter")(partial(_into_view, torch.select))
lowers("diagonal_scatter")(partial(_into_view, torch.diagonal))
