"""Calls that rearrange elements into a new tensor. Views need no rule: the recorder reads their strides."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...ops.movement import concatenate, take
from ...ops.value import Value
from ..calls import listed
from .rules import lowers, require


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
    counts = listed(repeats)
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
        x, dim = x.flatten(), 0
    return take(x, dim, torch.arange(x.shape[dim]).repeat_interleave(torch.as_tensor(counts)))


@lowers("flip")
def flip(x: Value, *axes: Any, dims: Any = None) -> Value:
    for axis in listed(axes or (dims,)) if x.rank else ():
        x = take(x, axis, torch.arange(x.shape[axis]).flip(0))
    return x.viewing(x.view)  # never the argument itself


@lowers("roll")
def roll(x: Value, shifts: Any, dims: Any = None) -> Value:
    if dims is None or dims in ((), []):
        return roll(x.flatten(), shifts, 0).reshape(*x.shape)
    for shift, axis in zip(listed((shifts,)), listed((dims,)), strict=True):
        x = take(x, axis, torch.arange(x.shape[axis]).roll(shift))
    return x


def _triangle(part: Callable[..., Tensor], x: Value, diagonal: int = 0) -> Value:
    return x.builder.constant(part(torch.ones(x.shape[-2:], dtype=torch.bool), diagonal)).where(x, False)


lowers("tril")(partial(_triangle, torch.tril))
lowers("triu")(partial(_triangle, torch.triu))
