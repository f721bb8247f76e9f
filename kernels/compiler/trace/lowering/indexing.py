"""Indexing by tensors, embeddings and one-hot codes."""

from math import prod
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...ops.movement import gather, take
from ...ops.value import Operand, Value
from .arithmetic import masked_fill
from .table import lowers, require

lowers("gather")(lambda x, dim, index: gather(x, dim, index))
lowers("index_select")(lambda x, dim, index: take(x, dim, index.reshape(-1)))


@lowers(F.embedding)
def embedding(
    index: Value,
    weight: Value,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Value:
    require(
        max_norm is None and not scale_grad_by_freq and not sparse, "max_norm, sparse or scale_grad_by_freq"
    )
    rows = take(weight, 0, index)
    if padding_idx is None:
        return rows
    padding = index.apply("eq", padding_idx % weight.shape[0]).unsqueeze(-1)
    return padding.where(rows.detach(), rows)


def _is_class(labels: Value, count: int) -> Value:
    require(0 < count <= 2**24, "one_hot without num_classes")
    classes = labels.builder.constant(torch.arange(count, dtype=torch.float32))
    checked = take(classes, 0, labels)  # a label out of range is an error, not a row of zeros
    return checked.unsqueeze(-1).apply("eq", classes)


lowers(F.one_hot)(lambda labels, num_classes=-1: _is_class(labels, num_classes).to(torch.int64))


@lowers("scatter")
def scatter(x: Value, dim: int, index: Value, value: Operand) -> Value:
    """One number at one place of each row, as for a one-hot code."""
    require(not isinstance(value, Value) and index.shape == x.narrow(dim, 0, 1).shape, "this kind of scatter")
    chosen = _is_class(index.select(dim, 0), x.shape[dim]).move(-1, dim)
    return masked_fill(x, chosen, value)


def _positions(item: Any, x: Value) -> Value:
    if not isinstance(item, Value):
        item = x.builder.constant(torch.tensor(np.asarray(item)))
        item.origin = x.builder.tensors[item.view.buffer]
    if item.dtype not in (torch.bool, torch.uint8):
        return item.to(torch.int64)
    mask = item.known()
    require(
        mask is not None and mask.ndim == 1, "a mask as an index, whose result's shape depends on the data"
    )
    assert mask is not None
    return x.builder.constant(mask.nonzero()[:, 0])


def _apply_slices(x: Value, items: list[Any]) -> tuple[Value, dict[int, Value]]:
    """The view that the plain items select, and the tensor indices by their axes in it."""
    explicit = sum(item is not None and item is not Ellipsis for item in items)
    axis, indices = 0, {}
    for item in items:
        if item is Ellipsis:
            axis += x.rank - axis - explicit
            continue
        if item is None:
            x, axis = x.unsqueeze(axis), axis + 1
            continue
        explicit -= 1
        if isinstance(item, slice):
            chosen = range(x.shape[axis])[item]
            x = x.narrow(axis, chosen.start, len(chosen))
            strides = x.view.strides
            x = x.restrided(x.shape, (*strides[:axis], strides[axis] * chosen.step, *strides[axis + 1 :]))
        elif isinstance(item, int | np.integer):
            x, axis = x.select(axis, int(item)), axis - 1
        else:
            indices[axis] = _positions(item, x)
        axis += 1
    return x, indices


@lowers(Tensor.__getitem__)
def get_item(x: Value, index: Any) -> Value:
    x, indices = _apply_slices(x, list(index) if isinstance(index, tuple) else [index])
    first, last = min(indices), max(indices)
    require(last - first + 1 == len(indices), "tensor indices on axes that are not adjacent")
    flat: Value | None = None
    for axis, positions in indices.items():
        length = x.shape[axis]
        positions = (positions < 0).where(positions + length, positions)
        if flat is not None:
            inside = (positions >= 0) * (positions < length)
            positions = inside.where(flat * length + positions, -1)
        flat = positions
    assert flat is not None
    merged = x.reshape(*x.shape[:first], prod(x.shape[first : last + 1]), *x.shape[last + 1 :])
    return take(merged, first, flat)


@lowers(Tensor.__setitem__)
def set_masked(x: Value, mask: Any, value: Operand) -> Value:
    """Assignment to plain slices reaches `copy_` or `fill_` instead."""
    require(isinstance(mask, Value) and mask.dtype == torch.bool, "assignment through tensor indices")
    require(not isinstance(value, Value) or value.size == 1, "assignment of a tensor through a mask")
    return masked_fill(x, mask.reshape(*mask.shape, *[1] * (x.rank - mask.rank)), value)
