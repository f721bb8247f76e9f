"""Operators that only move elements: lookups, concatenation and partial assignment."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
import torch

from ..ir.strides import Shape, View, dense_strides, inverse, through
from .operators import Result, define
from .value import Builder, Call, Operand, Value, result_type

Place = tuple[int, Shape, Shape]  # the offset, shape and strides of a view


def lookup(table: Value, index: Value) -> Value:
    """result[o, j] = table[o, index[o, j]]"""
    return table.emit("lookup", index)


def sum_by_index(terms: Value, index: Value, length: int) -> Value:
    """result[o, index[o, j]] += terms[o, j], from zero. Of floats."""
    return terms.emit("lookup_backward", index, size=(length,))


define("lookup", gradient=lambda call, g: [sum_by_index(g, call.inputs[1], call.inputs[0].shape[1])])
define("lookup_backward", gradient=lambda call, g: [lookup(g, call.inputs[1])])


def take(x: Value, axis: int, index: Value | torch.Tensor) -> Value:
    """Replaces the axis by those of the index, as x[:, index] does. A tensor becomes a constant."""
    index = index if isinstance(index, Value) else x.builder.constant(index)
    axis %= x.rank
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    table = x.reshape(prod(before), x.shape[axis], prod(after))
    picked = lookup(table, index.to(torch.int64).reshape(1, index.size).expand((prod(before), index.size)))
    return picked.reshape(*before, *index.shape, *after)


class Lines:
    """Tensors as [outer, axis, inner], for an index like gather's that is expanded over the inner axes."""

    def __init__(self, index: Value, axis: int) -> None:
        self.axis = axis = axis % index.rank
        expanded = index.view.repeated_axes
        inner = [a for a in range(axis + 1, index.rank) if index.shape[a] == 1 or a in expanded]
        outer = [a for a in range(index.rank) if a != axis and a not in inner]
        self._order, self._shape = (*outer, axis, *inner), index.shape
        self._outer, self._inner = [index.shape[a] for a in outer], [index.shape[a] for a in inner]
        for each in inner:
            index = index.narrow(each, 0, 1)
        self.index = index.to(torch.int64).permute(self._order).reshape(prod(self._outer), index.shape[axis])

    def reached(self, x: Value) -> Value:
        """The part of x that the index spans on the other axes."""
        for axis, length in enumerate(self._shape):
            x = x if axis == self.axis else x.narrow(axis, 0, length)
        return x

    def fold(self, x: Value) -> Value:
        shape = prod(self._outer), x.shape[self.axis], prod(self._inner)
        return self.reached(x).permute(self._order).reshape(*shape)

    def unfold(self, x: Value) -> Value:
        return x.reshape(*self._outer, x.shape[1], *self._inner).permute(inverse(self._order))


def gather(x: Value, axis: int, index: Value) -> Value:
    """As torch.gather."""
    lines = Lines(index, axis)
    return lines.unfold(lookup(lines.fold(x), lines.index))


def assemble(
    builder: Builder,
    size: int,
    dtype: torch.dtype,
    base: Value | None,
    parts: Sequence[tuple[Place, Operand]],
) -> Value:
    """A flat buffer with each part at its place, and elsewhere the base, or zeros. No places overlap."""
    places = tuple([place for place, _ in parts])
    contents = [part for _, part in parts]
    return builder.emit("assemble", base, *contents, size=size, dtype=dtype, places=places)[0]


def _assemble_gradient(call: Call, g: Value) -> list[Value | None]:
    base, places, g = call.inputs[0], call.attributes["places"], g.contiguous()
    holes = [(place, 0.0) for place in places]
    rest = assemble(g.builder, g.size, g.dtype, g, holes) if base and base.tracked else None
    return [rest, *(g.restrided(shape, strides, offset) for offset, shape, strides in places)]


define(
    "assemble", results=lambda *_, size, dtype, places: [Result((size,), dtype)], gradient=_assemble_gradient
)


def replaced(whole: Value, part: Value, contents: Value) -> Value:
    """A contiguous value, with other contents in a view of it. Its own gradient is zero there, not None."""
    place = part.view.offset - whole.view.offset, part.shape, part.view.strides
    flat = assemble(whole.builder, whole.size, whole.dtype, whole.flatten(), [(place, contents)])
    return flat.reshape(*whole.shape)


def updated(whole: Value, part: Value, contents: Value) -> Value:
    """As `replaced`, for contents that were worked out from the part."""
    covers = part.size == whole.size > 0 and part.is_contiguous
    return contents.reshape(*whole.shape) if covers else replaced(whole, part, contents)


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
