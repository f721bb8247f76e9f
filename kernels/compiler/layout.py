"""Arithmetic on shapes and strides."""

from functools import lru_cache
from math import prod
from typing import NamedTuple

Shape = tuple[int, ...]
_remembered = lru_cache(4096)  # every run is recorded, and meets the same shapes


class View(NamedTuple):
    """Elements of one of a graph's buffers."""

    buffer: int
    offset: int
    shape: Shape
    strides: Shape

    def reshaped(self, shape: Shape) -> "View | None":
        """The same elements in the same order, or None if strides cannot express that."""
        strides = strides_after_reshape(self.shape, self.strides, shape)
        return None if strides is None else View(self.buffer, self.offset, shape, strides)


@_remembered
def contiguous_strides(shape: Shape) -> Shape:
    strides, step = [], 1
    for length in reversed(shape):
        strides.append(step)
        step *= length
    return tuple(reversed(strides))


@_remembered
def is_contiguous(shape: Shape, strides: Shape) -> bool:
    step = 1
    for length, stride in zip(reversed(shape), reversed(strides), strict=True):
        if length > 1 and stride != step:
            return False
        step *= length
    return True


@_remembered
def memory_order(shape: Shape, strides: Shape) -> Shape:
    """The axes from the slowest to the fastest. Axes of length 1 or stride 0 keep their places."""
    moving = [axis for axis in range(len(shape)) if shape[axis] > 1 and strides[axis] > 0]
    order = list(range(len(shape)))
    for place, axis in zip(moving, sorted(moving, key=lambda axis: -strides[axis]), strict=True):
        order[place] = axis
    return tuple(order)


@_remembered
def inverse(order: Shape) -> Shape:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


@_remembered
def broadcast_shape(*shapes: Shape) -> Shape:
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis in range(-len(shape), 0):
            if result[axis] == 1:
                result[axis] = shape[axis]
            elif shape[axis] not in (1, result[axis]):
                raise ValueError(f"shapes {shapes} do not broadcast")
    return tuple(result)


def merged_shape(shape: Shape, all_strides: list[Shape]) -> Shape:
    """The shape of fewest axes (one at least) that views with each of these strides can take."""
    merged: list[int] = []
    previous = None
    for axis, length in enumerate(shape):
        if length == 1:
            continue
        if previous is not None and all(s[previous] == s[axis] * length for s in all_strides):
            merged[-1] *= length
        else:
            merged.append(length)
        previous = axis
    return tuple(merged) or (1,)


@_remembered
def strides_after_reshape(shape: Shape, strides: Shape, new_shape: Shape) -> Shape | None:
    if prod(shape) != prod(new_shape):
        return None
    old = [(length, stride) for length, stride in zip(shape, strides, strict=True) if length > 1]
    result = []
    left, step = 1, 1  # of the run of evenly spaced elements that is being divided up
    for length in reversed(new_shape):
        if left == 1 and length > 1:
            left, step = old.pop()
        while left % length:
            outer, stride = old.pop()
            if stride != step * left:
                return None
            left *= outer
        result.append(step)
        left //= length
        step *= length
    return tuple(reversed(result))
