"""Operators that only move elements: lookups, concatenation and partial assignment."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
import torch

from ..ir.strides import Shape, View, dense_strides, through
from .table import Result, define
from .value import Builder, Call, Operand, Value, result_type

Place = tuple[int, Shape, Shape]  # the offset, shape and strides of a view


def _lookup(table: Value, index: Value) -> Value:
    """result[o, j] = table[o, index[o, j]]"""
    return table.builder.emit("lookup", table, index)[0]


def _lookup_gradient(call: Call, g: Value) -> list[Value]:
    table, index = call.inputs
    return g.builder.emit("lookup_backward", g, index, table=table.shape)


define("lookup", lambda table, index: [Result((*index.shape, table.shape[2]), table.dtype)], _lookup_gradient)
define(
    "lookup_backward", lambda g, index, table: [Result(table)], lambda call, g: [_lookup(g, call.inputs[1])]
)
define("transpose")


def take(x: Value, axis: int, index: Value) -> Value:
    """Replaces the axis by those of the index, as x[:, index] does."""
    axis %= x.rank
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    table = x.reshape(prod(before), x.shape[axis], prod(after))
    picked = _lookup(table, index.to(torch.int64).reshape(1, index.size).expand((prod(before), index.size)))
    return picked.reshape(*before, *index.shape, *after)


def gather(x: Value, axis: int, index: Value) -> Value:
    """As torch.gather."""
    for other in range(x.rank):
        if other != axis % x.rank:
            x = x.narrow(other, 0, index.shape[other])
    table, positions = x.move(axis, -1), index.to(torch.int64).move(axis, -1)
    rows = prod(positions.shape[:-1])
    picked = _lookup(table.reshape(rows, table.shape[-1], 1), positions.reshape(rows, positions.shape[-1]))
    return picked.reshape(*positions.shape).move(-1, axis)


def assemble(
    builder: Builder,
    size: int,
    dtype: torch.dtype,
    base: Value | None,
    parts: Sequence[tuple[Place, Operand]],
) -> Value:
    """A flat buffer with each part at its place, and elsewhere the base, or zeros. No places overlap."""
    places = tuple([place for place, _ in parts])
    return builder.emit(
        "assemble", base, *[part for _, part in parts], size=size, dtype=dtype, places=places
    )[0]


def _assemble_gradient(call: Call, g: Value) -> list[Value | None]:
    base, places, g = call.inputs[0], call.attributes["places"], g.contiguous()
    holes = [(place, 0.0) for place in places]
    rest = assemble(g.builder, g.size, g.dtype, g, holes) if base and base.tracked else None
    return [rest, *(g.restrided(shape, strides, offset) for offset, shape, strides in places)]


define("assemble", lambda *inputs, size, dtype, places: [Result((size,), dtype)], _assemble_gradient)


def concatenate(parts: Sequence[Value], axis: int) -> Value:
    lengths = list(parts[0].shape)
    lengths[axis] = sum(part.shape[axis] for part in parts)
    shape, placed, start = tuple(lengths), [], 0
    strides, dtype = dense_strides(shape), result_type(parts)
    for part in parts:
        placed.append(((start * strides[axis], part.shape, strides), part.to(dtype)))
        start += part.shape[axis]
    return assemble(parts[0].builder, prod(shape), dtype, None, placed).reshape(*shape)


class Mosaic:
    """Parts of one buffer that do not overlap, kept until one `assemble` puts them together.

    Each call takes time in proportion to its part, so a loop that fills a tensor row by row stays linear.
    """

    def __init__(self, size: int) -> None:
        self.parts: dict[Place, Value] = {}
        self._places: list[Any] = [None]
        self._owners = np.zeros(size, np.int32)  # of each element: the number of its place, or 0

    def _under(self, view: View) -> np.ndarray:
        strides = [stride * self._owners.itemsize for stride in view.strides]
        return np.lib.stride_tricks.as_strided(self._owners[view.offset :], view.shape, strides)

    def misses(self, view: View) -> bool:
        return not self._under(view).any()

    def put(self, view: View, part: Value) -> bool:
        """Replaces a part at the same place. False if it overlaps any other."""
        if view[1:] not in self.parts:
            if not self.misses(view):
                return False
            self._under(view)[...] = len(self._places)
            self._places.append(view[1:])
        self.parts[view[1:]] = part
        return True

    def get(self, view: View) -> Value | None:
        """Those elements, if they lie within one part."""
        owners = self._under(view)
        owner = owners.flat[0]
        if not owner or (owners != owner).any():
            return None
        place, part = View(view.buffer, *self._places[owner]), self.parts[self._places[owner]]
        found = through(view, place, part.view.expanded(place.shape))
        return found and part.viewing(found)
