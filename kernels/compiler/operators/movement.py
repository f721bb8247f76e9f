"""Operators that only move elements: lookups, concatenation and partial assignment."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import TYPE_CHECKING

from ..value import Value, empty, result_type, write

if TYPE_CHECKING:
    from ..gradients import Gradients


def _lookup(table: Value, index: Value) -> Value:
    """result[o, j] = table[o, index[o, j]]"""
    graph = table.graph
    if table.shape[1] > 2**24:
        raise NotImplementedError("a table of more than 2^24 rows")
    table = table.with_adjacent_columns()
    picked = empty(graph, (*index.shape, table.shape[2]), table.dtype)
    graph.emit("lookup", (table, index), (picked,))

    def backward(gradients: Gradients, g: Value) -> None:
        gradient = empty(graph, table.shape)
        graph.emit("lookup_backward", (g.with_adjacent_columns(), index), (gradient,))
        gradients.add(table, gradient)

    graph.differentiate_with(backward, (table,), (picked,))
    return picked


def take(x: Value, axis: int, index: Value) -> Value:
    """Replaces the axis by those of the index, as x[:, index] does."""
    axis %= x.rank
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    table = x.reshape(prod(before), x.shape[axis], prod(after))
    picked = _lookup(table, index.reshape(1, -1).expand((prod(before), index.size)))
    return picked.reshape(*before, *index.shape, *after)


def gather(x: Value, axis: int, index: Value) -> Value:
    """As torch.gather."""
    for other in range(x.rank):
        if other != axis % x.rank:
            x = x.narrow(other, 0, index.shape[other])
    table, positions = x.move(axis, -1), index.move(axis, -1)
    picked = _lookup(table.reshape(-1, table.shape[-1], 1), positions.reshape(-1, positions.shape[-1]))
    return picked.reshape(*positions.shape).move(-1, axis)


def concatenate(parts: Sequence[Value], axis: int) -> Value:
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    result = empty(parts[0].graph, tuple(shape), result_type(parts))

    def split(whole: Value) -> list[tuple[Value, Value]]:
        pairs, start = [], 0
        for part in parts:
            pairs.append((part, whole.narrow(axis, start, part.shape[axis])))
            start += part.shape[axis]
        return pairs

    def backward(gradients: Gradients, g: Value) -> None:
        for part, share in split(g):
            gradients.add(part, share)

    for part, place in split(result):
        write(place, part)
    result.graph.differentiate_with(backward, tuple(parts), (result,))
    return result


def assign(target: Value, source: Value) -> Value:
    """A new version of the target's whole buffer, flat, in which the target's elements are the source's."""
    graph, (buffer, offset, shape, strides) = target.graph, target.view
    whole = target.is_whole
    old = (target.detach() if whole else target).restrided((graph.sizes[buffer],), (1,), -offset)
    source = source.expand(shape)

    def part_of(flat: Value) -> Value:
        return flat.restrided(shape, strides, offset)

    def overwritten(flat: Value, new_part: Value | float) -> Value:
        result = empty(graph, flat.shape, flat.dtype)
        if not whole:
            write(result, flat)
        write(part_of(result), new_part)
        return result

    def backward(gradients: Gradients, g: Value) -> None:
        g = g.contiguous()
        gradients.add(source, part_of(g))
        if old.tracked:
            gradients.add(old, overwritten(g, 0.0))

    updated = overwritten(old, source)
    graph.differentiate_with(backward, (old, source), (updated,), buffer)
    return updated
