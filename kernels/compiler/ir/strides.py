"""Arithmetic on shapes and strides."""

from collections.abc import Sequence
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

    def permuted(self, order: Sequence[int]) -> "View":
        buffer, offset, shape, strides = self
        return View(buffer, offset, tuple([shape[a] for a in order]), tuple([strides[a] for a in order]))

    def expanded(self, shape: Shape) -> "View":
        if shape == self.shape:
            return self
        if broadcast_shape(shape, self.shape) != shape:
            raise ValueError(f"shape {self.shape} does not expand to {shape}")
        kept = [stride if n > 1 else 0 for n, stride in zip(self.shape, self.strides, strict=True)]
        return View(self.buffer, self.offset, shape, (0,) * (len(shape) - len(kept)) + tuple(kept))

    def resized(self, axis: int, length: int) -> "View":
        shape = list(self.shape)
        shape[axis] = length
        return View(self.buffer, self.offset, tuple(shape), self.strides)

    def unrepeated(self, spared: int | None) -> "View":
        """With a length of 1 along the axes where it is broadcast, except that one."""
        repeated = set(self.repeated_axes) - {spared}
        return self._replace(shape=tuple([1 if axis in repeated else n for axis, n in enumerate(self.shape)]))

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def order(self) -> Shape:
        return memory_order(self.shape, self.strides)

    @property
    def is_contiguous(self) -> bool:
        return is_contiguous(self.shape, self.strides)

    @property
    def has_adjacent_columns(self) -> bool:
        return not self.shape or self.shape[-1] == 1 or self.strides[-1] == 1

    @property
    def repeated_axes(self) -> list[int]:
        return [axis for axis, length in enumerate(self.shape) if length > 1 and self.strides[axis] == 0]

    @property
    def overlapping_axis(self) -> int | None:
        """The shorter of two axes that may reach the same elements, as those of sliding windows do."""
        axes = [axis for axis in reversed(self.order) if self.shape[axis] > 1 and self.strides[axis]]
        reach = 0
        for place, axis in enumerate(axes):
            if self.strides[axis] <= reach:
                return min(axes[place - 1], axis, key=self.shape.__getitem__)
            reach += (self.shape[axis] - 1) * self.strides[axis]
        return None


@_remembered
def dense_strides(shape: Shape, order: Shape | None = None) -> Shape:
    """Without gaps, and with the axes in that order from the slowest to the fastest."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        strides[axis] = step
        step *= shape[axis] or 1
    return tuple(strides)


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


def merged_shape(*views: View) -> Shape:
    """The shape of fewest axes (one at least) that these views of one shape can all take."""
    lengths: list[int] = []
    previous = None
    for axis, length in enumerate(views[0].shape):
        if length == 1:
            continue
        if previous is not None and all(x.strides[previous] == x.strides[axis] * length for x in views):
            lengths[-1] *= length
        else:
            lengths.append(length)
        previous = axis
    return tuple(lengths) or (1,)


def merged(*views: View) -> list[View]:
    shape = merged_shape(*views)
    return [view.reshaped(shape) or view for view in views]


@_remembered
def strides_after_reshape(shape: Shape, strides: Shape, new_shape: Shape) -> Shape | None:
    if prod(shape) != prod(new_shape):
        return None
    if 0 in shape:
        return dense_strides(new_shape)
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


def through(view: View, place: View, source: View) -> View | None:
    """If `source` was copied to `place`, which covers `view`: those elements where they came from."""
    axes = [axis for axis in place.order if place.shape[axis] > 1]
    reached, moves = [0] * len(place.shape), []
    for distance, count in ((view.offset - place.offset, 2), *zip(view.strides, view.shape, strict=True)):
        moves.append(0)
        for axis in axes if count > 1 else ():
            steps, distance = divmod(distance, place.strides[axis])
            reached[axis] += steps * (count - 1)
            moves[-1] += steps * source.strides[axis]
        if count > 1 and distance:
            return None
    if any(last >= length for last, length in zip(reached, place.shape, strict=True)):
        return None
    return View(source.buffer, source.offset + moves[0], view.shape, tuple(moves[1:]))
