"""Positions that follow from comparing elements. None of them has a gradient."""

from enum import IntEnum
from math import prod
from typing import Any

from .value import Value


class Ranking(IntEnum):
    """As in ranking.h."""

    STABLE, TOP, TOP_UNSORTED = range(3)


def _by_rows(op: str, x: Value, axis: int, **attributes: Any) -> Value:
    last = x.detach().move(axis, -1)
    positions = last.as_rows().emit(op, **attributes)
    return positions.reshape(*last.shape[:-1], prod(positions.shape[1:])).move(-1, axis)


def argsort(
    x: Value, axis: int, descending: bool = False, count: int | None = None, ranking: Ranking = Ranking.STABLE
) -> Value:
    size = (x.shape[axis] if count is None else count,)
    return _by_rows("argsort", x, axis, size=size, descending=bool(descending), ranking=int(ranking))


def _facing(x: Value, largest: bool) -> Value:
    return x if largest else -x if x.dtype.is_floating_point else -1 - x.widened()


def extreme_position(x: Value, axis: int, largest: bool = True) -> Value:
    """Of the first largest or smallest element. It keeps the axis, with length 1."""
    return _by_rows("argmax", _facing(x, largest), axis)


def running_position(x: Value, axis: int, largest: bool = True) -> Value:
    """Of the largest or smallest element so far."""
    return _by_rows("running_argmax", _facing(x, largest), axis)


def search(bounds: Value, values: Value, right: bool) -> Value:
    """As torch.searchsorted, for bounds and values of one type."""
    rows = prod(bounds.shape[:-1])
    listed = values.reshape(rows, values.size // rows if rows else 0)
    return bounds.as_rows().emit("search", listed, right=bool(right)).reshape(*values.shape)
