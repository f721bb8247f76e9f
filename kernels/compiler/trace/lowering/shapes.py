"""Calls that rearrange elements into a new tensor. Views need no rule: the recorder reads their strides."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...ops.movement import concatenate, take
from ...ops.value import Value
from .table import lowers, require


def _integers(arguments: Sequence[Any]) -> tuple[int, ...]:
    return tuple(arguments[0] if isinstance(arguments[0], Sequence) else arguments)


@lowers(torch.cat, torch.concat, torch.concatenate)
def cat(tensors: Sequence[Value], dim: int = 0, *, axis: int | None = None) -> Value:
    rank = max(x.rank for x in tensors)  # PyTorch lets an empty vector stand among tensors of any shape
    require(not any(x.tracked for x in tensors if x.rank != rank), "a learned vector that is empty")
    return concatenate([x for x in tensors if x.rank == rank], dim if axis is None else axis)


@lowers(torch.stack)
def stack(tensors: Sequence[Value], dim: int = 0) -> Value:
    return concatenate([x.unsqueeze(dim) for x in tensors], dim)


@lowers(Tensor.repeat)
def repeat(x: Value, *repeats: Any) -> Value:
    counts = _integers(repeats)
    x = x.reshape(*[1] * (len(counts) - x.rank), *x.shape)
    for axis, count in enumerate(counts):
        if count != 1:
            spread = x.unsqueeze(axis).expand((*x.shape[:axis], count, *x.shape[axis:]))
            x = spread.reshape(*x.shape[:axis], count * x.shape[axis], *x.shape[axis + 1 :])
    return x.clone()


@lowers("repeat_interleave")
def repeat_interleave(
    x: Value, repeats: int | Value, dim: int | None = None, *, output_size: Any = None
) -> Value:
    counts = repeats.known() if isinstance(repeats, Value) else repeats
    require(counts is not None, "repeats that vary, so that the result's shape depends on the data")
    if dim is None:
        x, dim = x.reshape(x.size), 0
    return _reorder(x, dim, torch.arange(x.shape[dim]).repeat_interleave(torch.as_tensor(counts)))


def _reorder(x: Value, axis: int, positions: Tensor) -> Value:
    return take(x, axis, x.builder.constant(positions))


@lowers("flip")
def flip(x: Value, *axes: Any, dims: Any = None) -> Value:
    for axis in _integers(axes or (dims,)) if x.rank else ():
        x = _reorder(x, axis, torch.arange(x.shape[axis]).flip(0))
    return x.viewing(x.view)  # never the argument itself


@lowers("roll")
def roll(x: Value, shifts: Any, dims: Any = None) -> Value:
    if dims is None or dims in ((), []):
        return roll(x.reshape(x.size), shifts, 0).reshape(*x.shape)
    for shift, axis in zip(_integers((shifts,)), _integers((dims,)), strict=True):
        x = _reorder(x, axis, torch.arange(x.shape[axis]).roll(shift))
    return x


def _keep(x: Value, where: Tensor) -> Value:
    return x.builder.constant(where).where(x, False)


lowers("tril")(lambda x, diagonal=0: _keep(x, torch.ones(x.shape[-2:], dtype=torch.bool).tril(diagonal)))
lowers("triu")(lambda x, diagonal=0: _keep(x, torch.ones(x.shape[-2:], dtype=torch.bool).triu(diagonal)))
