"""Positions that follow from comparing elements. None of them has a gradient."""

from enum import IntEnum
from math import prod
from typing import Any

import torch

from .table import Result, define
from .value import Value

define("argsort", lambda x, size, descending, ranking: [Result((x.shape[0], *size), torch.int64)])
define("running_argmax", lambda x: [Result(x.shape, torch.int64)])
define("search", lambda bounds, values, right: [Result(values.shape, torch.int64)])


class Ranking(IntEnum):
    """As in ranking.h."""

    STABLE, TOP, TOP_UNSORTED = range(3)


def _by_rows(op: str, x: Value, axis: int, **attributes: Any) -> Value:
    last = x.detach().move(axis, -1)
    (positions,) = x.builder.emit(op, last.reshape(prod(last.shape[:-1]), x.shape[axis]), **attributes)
    return positions.reshape(*last.shape[:-1], positions.shape[1]).move(-1, axis)


def argsort(
    x: Value, axis: int, descending: bool = False, count: int | None = None, ranking: Ranking = Ranking.STABLE
) -> Value:
    size = (x.shape[axis] if count is None else count,)
    return _by_rows("argsort", x, axis, size=size, descending=bool(descending), ranking=int(ranking))


def running_argmax(x: Value, axis: int) -> Value:
    return _by_rows("running_argmax", x, axis)


def search(bounds: Value, values: Value, right: bool) -> Value:
    """As torch.searchsorted, for bounds and values of one type."""
    rows = prod(bounds.shape[:-1])
    listed = values.reshape(rows, values.size // rows if rows else 0)
    (positions,) = values.builder.emit(
        "search", bounds.reshape(rows, bounds.shape[-1]), listed, right=bool(right)
    )
    return positions.reshape(*values.shape)
