"""Writes entries [outer, listed, inner] into the rows of a base [outer, rows, inner] that an index names."""

from enum import IntEnum
from math import inf, prod

import torch

from ..ir.graph import FLOAT
from .movement import lookup, replaced, sum_by_index
from .operators import define
from .value import Call, Value


class Combination(IntEnum):
    """As in lookup.cpp."""

    REPLACE, ADD, MULTIPLY, LARGEST, SMALLEST = range(5)


def unchanged(base: Value, entries: Value) -> Value:
    """After a write of no entries, whose gradient is then zero rather than None."""
    whole = base.contiguous()
    return replaced(whole, whole.emptied(), entries.emptied())


def scatter(base: Value, index: Value, entries: Value, how: Combination = Combination.REPLACE) -> Value:
    """Entry by entry, so of two that replace one row the later stays. Arithmetic is in floats or int64."""
    if not entries.size:
        return unchanged(base, entries)
    if how == Combination.ADD and base.dtype == FLOAT:
        return base + sum_by_index(entries, index, base.shape[1])
    return base.emit("scatter", index, entries, how=int(how))


def filled(base: Value, index: Value, number: float) -> Value:
    return scatter(base, index, base.builder.full((*index.shape, base.shape[2]), number, base.dtype))


def counts(index: Value, length: int) -> Value:
    """How often each row is named, as [outer, rows, 1] floats."""
    if index.shape[1] > 2**24:
        raise NotImplementedError("counts of more than 2^24 indices")
    return sum_by_index(index.builder.full((*index.shape, 1), 1.0), index, length)


def _gradient(call: Call, g: Value) -> list[Value | None]:
    """Extremes are only taken of detached values. As in autograd, an overwritten entry gets one too."""
    (base, index, entries), (result,) = call.inputs, call.outputs
    if call.attributes["how"] == Combination.REPLACE:
        return [filled(g, index, 0.0), None, lookup(g, index)]
    zero = entries.apply("eq", 0.0)
    only_zero = zero * lookup(sum_by_index(zero.to(FLOAT), index, base.shape[1]), index).apply("eq", 1.0)
    others = scatter(base, index, only_zero.where(1.0, entries), Combination.MULTIPLY)
    factors = scatter(g.builder.full(base.shape, 1.0), index, entries, Combination.MULTIPLY)
    by_entries = only_zero.where(
        lookup(g * others, index), lookup(g * result, index) / zero.where(1.0, entries)
    )
    return [g * factors, None, by_entries]


define("scatter", gradient=_gradient)
define("sparse_product", products=lambda table, sources, *_: 2 * prod(sources) * table[2])


def extremes(base: Value, index: Value, entries: Value, largest: bool, include_base: bool) -> Value:
    """Without a gradient. Rows that no entry names keep the base."""
    low, high = (-inf, inf) if base.dtype == FLOAT else (-(2**63), 2**63 - 1)
    start = base.detach() if include_base else filled(base.detach(), index, low if largest else high)
    return scatter(start, index, entries.detach(), Combination.LARGEST if largest else Combination.SMALLEST)


def first_extremes(entries: Value, index: Value, length: int, largest: bool) -> Value:
    """Each row's extreme entry, or zero. The first of equal ones gets all of the gradient."""
    builder, (outer, listed, inner) = entries.builder, entries.shape
    if listed > 2**24:
        raise NotImplementedError("extremes of more than 2^24 entries")
    zeros = builder.full((outer, length, inner), 0.0)
    best = extremes(zeros, index, entries, largest, include_base=False)
    places = builder.constant(torch.arange(listed, dtype=FLOAT).reshape(1, listed, 1))
    winning = entries.apply("eq", lookup(best, index)) + entries.is_nan()
    first = extremes(zeros, index, winning.where(places, inf), largest=False, include_base=False)
    chosen = places.apply("eq", lookup(first, index)).where(entries, 0.0)
    return best.with_gradient_of(sum_by_index(chosen, index, length))
