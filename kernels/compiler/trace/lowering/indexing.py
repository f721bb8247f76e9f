"""Reading and assigning through tensors as indices, and one-hot codes."""

from collections.abc import Sequence
from functools import cache
from math import prod
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...ir.graph import FLOAT
from ...ir.strides import Shape, broadcast_shape, inverse
from ...ops.movement import concatenate, gather, lookup, take, updated
from ...ops.reductions import cumsum
from ...ops.value import Builder, Operand, Value, total
from ..calls import tensors_in
from .arithmetic import cast, truth
from .rules import lowers, require
from .scatters import as_entries, reduced_into

_FLAGS = torch.bool, torch.uint8
Indices = dict[int, Value]  # by the first axis that each applies to; a mask spans as many as it has


@lowers("gather")
def gather_along(x: Value, dim: int, index: Value, *, sparse_grad: bool = False) -> Value:
    require(not sparse_grad, "sparse_grad")
    if not index.size:
        return x.restrided(index.shape, (0,) * index.rank)
    return gather(x.atleast_1d(), dim, index.atleast_1d()).reshape(*index.shape)


@lowers("index_select")
def index_select(x: Value, dim: int, index: Value) -> Value:
    picked = take(x.atleast_1d(), dim, index.atleast_1d())
    return picked if x.rank else picked.reshape()


@cache
def _take_along_dim_wraps() -> bool:
    """Newer versions of PyTorch take any index modulo the length."""
    try:
        torch.take_along_dim(torch.zeros(1), torch.tensor([-2]), 0)
    except (IndexError, RuntimeError):
        return False
    return True


@lowers("take_along_dim")
def take_along_dim(x: Value, indices: Value, dim: int | None = None) -> Value:
    if dim is None:
        return take(x.flatten(), 0, indices.flatten())
    dim, length = dim % x.rank, x.shape[dim]
    if _take_along_dim_wraps():
        indices = indices - indices.apply("floor_divide", length) * length
    shape = broadcast_shape(x.narrow(dim, 0, 1).shape, indices.shape)
    return gather(x.expand((*shape[:dim], length, *shape[dim + 1 :])), dim, indices.expand(shape))


@lowers(F.one_hot)
def one_hot(labels: Value, num_classes: int = -1) -> Value:
    require(0 < num_classes <= 2**24, "one_hot without num_classes")
    classes = labels.builder.constant(torch.arange(num_classes, dtype=FLOAT))
    checked = take(classes, 0, labels)  # a label out of range is an error, not a row of zeros
    return checked.unsqueeze(-1).apply("eq", classes).to(torch.int64)


def _as_index(builder: Builder, item: Any) -> Any:
    """Lists, arrays and flags become constants."""
    require(not (isinstance(item, slice) and tensors_in(item)), "a slice whose bounds are tensors")
    if item is None or item is Ellipsis or isinstance(item, Value | slice) or type(item) is int:
        return item
    array = np.array(item)
    value = builder.constant(tensor := torch.from_numpy(array if array.size else array.astype(np.int64)))
    value.origin = tensor
    return value


def _apply_slices(x: Value, index: Any) -> tuple[Value, Indices]:
    """The view that the plain items select, and the others."""
    if isinstance(index, list):  # PyTorch still takes some of these for tuples
        require(all(isinstance(each, int) for each in index), "a list of indices in place of a tuple")
    items = [_as_index(x.builder, item) for item in (index if isinstance(index, tuple) else [index])]
    spans = [
        item.rank if isinstance(item, Value) and item.dtype in _FLAGS else int(item not in (None, Ellipsis))
        for item in items
    ]
    axis, indices = 0, {}
    for place, item in enumerate(items):
        if item is Ellipsis:
            axis = x.rank - sum(spans[place:])
        elif isinstance(item, int):
            require(-x.shape[axis] <= item < x.shape[axis], "an index out of range")
            x = x.select(axis, item)
        elif isinstance(item, slice):
            chosen = range(x.shape[axis])[item]
            x, strides = x.narrow(axis, chosen.start, len(chosen)), list(x.view.strides)
            strides[axis] *= chosen.step
            x, axis = x.restrided(x.shape, tuple(strides)), axis + 1
        else:
            x = x if spans[place] else x.unsqueeze(axis)
            if item is not None:
                indices[axis] = item
            axis += spans[place] or 1
    return x, indices


def _by_axis(indices: Indices) -> dict[int, Value | Tensor]:
    """Positions on each axis. Those that are the same at every step are tensors."""
    found: dict[int, Value | Tensor] = {}
    for axis, item in indices.items():
        known = item.known()
        if item.dtype not in _FLAGS:
            found[axis] = item.to(torch.int64) if known is None else known.long()
        elif known is None:
            raise NotImplementedError("a mask as an index, whose result's shape depends on the data")
        else:
            found.update(enumerate(torch.atleast_1d(known).nonzero(as_tuple=True), axis))
    return found


def _flat_index(builder: Builder, positions: list[Value | Tensor], lengths: Sequence[int]) -> Value:
    """One index over all those axes. Each is checked at its own size; only the last sum has the full one."""
    fixed, terms = [], []
    for place, (each, length) in enumerate(zip(positions, lengths, strict=True)):
        stride = prod(lengths[place + 1 :])
        if isinstance(each, Tensor):
            require(((each >= -length) & (each < length)).all(), "an index out of range")
            fixed.append(torch.where(each < 0, each + length, each) * stride)
        elif len(positions) == 1:
            terms.append((each < 0).where(each + length, each))
        else:
            terms.append(take(builder.constant(torch.arange(length).repeat(2) * stride), 0, each + length))
    if fixed:
        terms.append(builder.constant(sum(fixed[1:], fixed[0])))
    return total(sorted(terms, key=lambda term: term.size))


class _Selection:
    """x as [before, indexed, after], and the rows of that which the indices name."""

    def __init__(self, x: Value, indices: Indices) -> None:
        positions = _by_axis(indices)
        # An index without axes acts as a number does. The others' axes stay in place if they are adjacent.
        shaped = [axis for axis, each in positions.items() if each.shape] or [0]
        kept = [axis for axis in range(x.rank) if axis not in positions]
        apart = any(shaped[0] < axis < shaped[-1] for axis in kept)
        split = 0 if apart else sum(axis < shaped[0] for axis in kept)
        groups = kept[:split], list(positions), kept[split:]
        before, lengths, after = ([x.shape[axis] for axis in group] for group in groups)
        flat = _flat_index(x.builder, list(positions.values()), lengths)
        self.order = (*groups[0], *groups[1], *groups[2])
        self.shape: Shape = (*before, *flat.shape, *after)
        self.table = x.permute(self.order).reshape(prod(before), prod(lengths), prod(after))
        self.index = flat.reshape(1, flat.size).expand((prod(before), flat.size))


def _read(x: Value, indices: Indices) -> Value:
    selection = _Selection(x, indices)
    return lookup(selection.table, selection.index).reshape(*selection.shape)


def _written(x: Value, indices: Indices, values: Operand, accumulate: bool = False) -> Value:
    entries = as_entries(values, x)
    while entries.rank and entries.shape[0] == 1:
        entries = entries.select(0, 0)
    (axis, mask), *others = indices.items()
    after = x.rank - axis - max(mask.rank, 1)
    if mask.dtype in _FLAGS and not others and entries.rank <= after:  # any number of places will do
        entries = cast(x + entries, x.dtype) if accumulate else entries
        return truth(mask).reshape(*mask.shape, *[1] * after).where(entries, x).to(x.dtype)
    selection = _Selection(x, indices)
    entries = entries.expand(selection.shape).reshape(*selection.index.shape, selection.table.shape[2])
    table = reduced_into(selection.table, selection.index, entries, "sum" if accumulate else "replace")
    return table.reshape(*x.permute(selection.order).shape).permute(inverse(selection.order))


@lowers(Tensor.__getitem__)
def get_item(x: Value, index: Any) -> Value:
    return _read(*_apply_slices(x, index))


@lowers(Tensor.__setitem__)
def set_item(x: Value, index: Any, values: Operand) -> Value:
    """Assignment to plain slices reaches `copy_` or `fill_` instead."""
    whole = x.contiguous()
    part, indices = _apply_slices(whole, index)
    return updated(whole, part, _written(part, indices, values))


@lowers("index_put")
def index_put(x: Value, indices: Sequence[Value], values: Value, accumulate: bool = False) -> Value:
    return _written(*_apply_slices(x, tuple(indices)), values, accumulate).reshape(*x.shape)


lowers("take")(lambda x, index: _read(x.flatten(), {0: index}))


@lowers("put")
def put(x: Value, index: Value, source: Value, accumulate: bool = False) -> Value:
    return _written(x.flatten(), {0: index}, source.reshape(*index.shape), accumulate).reshape(*x.shape)


@lowers("index_fill")
def index_fill(x: Value, dim: int, index: Value, value: Operand) -> Value:
    """Through a mask, since a value's gradient counts each place once."""
    vector = x.atleast_1d()
    named = _written(x.builder.full((vector.shape[dim],), False, torch.bool), {0: index}, True)
    return named.along(dim, vector.rank).where(as_entries(value, x), vector).to(x.dtype).reshape(*x.shape)


@lowers("masked_select")
def masked_select(x: Value, mask: Value) -> Value:
    known, shape = mask.known(), broadcast_shape(x.shape, mask.shape)
    if known is None:
        raise NotImplementedError("the result's shape depends on the data")
    return take(x.expand(shape).flatten(), 0, known.expand(shape).ravel().nonzero()[:, 0])


@lowers("masked_scatter")
def masked_scatter(x: Value, mask: Value, source: Value) -> Value:
    known, shape = mask.known(), broadcast_shape(x.shape, mask.shape)
    flags = mask.expand(shape)
    taken = cumsum(flags.flatten(), 0) if known is None else known.expand(shape).ravel().cumsum(0)
    # A zero stands before the source, for the places before the first.
    padded = concatenate([x.builder.full((1,), False, x.dtype), source.flatten()], 0)
    return mask.where(take(padded, 0, taken).reshape(*shape), x)
