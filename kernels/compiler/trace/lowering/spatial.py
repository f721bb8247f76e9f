"""What the rules for convolution, pooling and resizing share.

They work on [samples, height, width, channels], where a signal is an image one pixel high. PyTorch is asked
for the shape and strides of each result, which depend on rounding modes, memory formats and its version.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch

from ...ir.graph import FLOAT
from ...ir.strides import Shape, memory_order
from ...ops.relayout import relaid
from ...ops.value import Value
from ...ops.windows import Window
from .rules import lowers, require

_LARGEST_SETTING = 2**20  # kMost in windows.h


class _Layout(NamedTuple):
    shape: Shape
    strides: Shape


def _outline(item: Any) -> Any:
    if isinstance(item, Value):
        require(item.dtype == FLOAT and item.size, "a tensor that is empty or holds no floats")
        return _Layout(item.shape, item.view.strides if item.origin is None else item.origin.stride())
    return tuple(map(_outline, item)) if isinstance(item, list | tuple) else item


@lru_cache(4096)
def _results_of(function: Callable[..., Any], args: Any, kwargs: Any) -> list[_Layout]:
    def blank(item: Any) -> Any:
        if not isinstance(item, _Layout):
            return item
        span = 1 + sum((n - 1) * stride for n, stride in zip(*item, strict=True))
        return torch.zeros(span, dtype=FLOAT).as_strided(*item)

    found = function(*map(blank, args), **{name: blank(each) for name, each in kwargs})
    return [_Layout(tuple(x.shape), x.stride()) for x in (found if isinstance(found, tuple) else [found])]


def layouts_of(function: Callable[..., Any], *args: Any, **kwargs: Any) -> list[_Layout]:
    """The shape and strides of each result of that call in PyTorch."""
    return _results_of(function, _outline(args), _outline(list(kwargs.items())))


def lowers_image(axes: int | None, *functions: Callable[..., Any]) -> Callable[[Any], Any]:
    """For calls on [samples, channels, ...] with that many further axes, or with all that the input has.

    The rule gets that number, the result's height and width, the image, and the call's other arguments.
    """

    def lower(function: Callable[..., Any], rule: Any, /, *args: Any, **kwargs: Any) -> Any:
        wanted = layouts_of(function, *args, **kwargs)
        x, count = args[0], axes or args[0].rank - 2
        require(count <= 2, "more than two axes of positions")
        size = per_axis(wanted[0].shape[-count:], count, 1)
        made = rule(count, size, as_image(x, count), *args[1:], **kwargs)
        parts = made if isinstance(made, tuple) else (made,)
        results = [laid_out(y.move(3, 1), *each) for y, each in zip(parts, wanted, strict=True)]
        return tuple(results) if isinstance(made, tuple) else results[0]

    def register(rule: Any) -> Any:
        for function in functions:
            lowers(function)(partial(lower, function, rule))
        return rule

    return register


def as_image(x: Value, axes: int) -> Value:
    x = x.unsqueeze(-2) if axes == 1 else x
    return (x.unsqueeze(0) if x.rank == 3 else x).move(1, 3)


def laid_out(x: Value, shape: Shape, strides: Shape) -> Value:
    """A new tensor with the strides of a dense one."""
    x, order = x.reshape(*shape), memory_order(shape, strides)
    return relaid(x if x.is_whole else x.clone(), order).restrided(shape, strides)


def per_axis(setting: int | Sequence[int], axes: int, neutral: int) -> Shape:
    """Down and across, from one number or one for each axis."""
    given = list(setting) if isinstance(setting, Sequence) else [setting]
    require(all(isinstance(each, int) for each in given), "a size that is no number")
    return (neutral,) * (2 - axes) + tuple(given * axes if len(given) == 1 else given)


def window(
    axes: int, taps: Any, stride: Any, padding: Any, dilation: Any, transposed: bool = False
) -> Window:
    settings = zip((taps, stride, padding, dilation), (1, 1, 0, 1), strict=True)
    down, across = zip(*[per_axis(each, axes, neutral) for each, neutral in settings], strict=True)
    require(max(*down, *across) <= _LARGEST_SETTING, "so large a window")
    return Window._make((*down, *across, transposed))
