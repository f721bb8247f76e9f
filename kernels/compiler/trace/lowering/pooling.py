"""Pooling and resizing."""

from functools import lru_cache
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ir.graph import FLOAT
from ...ir.strides import Shape
from ...ops import windows
from ...ops.movement import take
from ...ops.reductions import mean_over, sum_over
from ...ops.value import Value
from .rules import require
from .spatial import lowers_image, window

_LONGEST_RESIZED = 4096  # PyTorch is shown a square of this size


@lowers_image(1, F.max_pool1d, F.max_pool1d_with_indices, torch.max_pool1d)
@lowers_image(2, F.max_pool2d, F.max_pool2d_with_indices, torch.max_pool2d)
def max_pool(
    axes: int,
    size: Shape,
    x: Value,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Value | tuple[Value, Value]:
    sliding = window(axes, kernel_size, stride or kernel_size, padding, dilation)
    require(sliding.taps_y * sliding.taps_x <= 2**24, "so large a window")
    if max(sliding.dilation_y, sliding.dilation_x) > 1:
        for landings, length in zip(sliding.landings(size), x.shape[1:3], strict=True):
            require(((landings >= 0) & (landings < length)).any(1).all(), "a window wholly in the padding")
    maxima, taps = windows.max_pool(x, sliding, size)
    return (maxima, windows.positions_of(taps, sliding, x.shape[2])) if return_indices else maxima


def _window_sums(x: Value, sliding: windows.Window, size: Shape, weight: float) -> Value:
    weights = x.builder.full((1, sliding.taps_y, sliding.taps_x, x.shape[3]), weight)
    return windows.convolve(x, weights, None, sliding, size)


@lowers_image(1, F.avg_pool1d)
@lowers_image(2, F.avg_pool2d)
def average_pool(
    axes: int,
    size: Shape,
    x: Value,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    sliding = window(axes, kernel_size, stride or kernel_size, padding, 1)
    margins = (sliding.padding_y, sliding.padding_x) if count_include_pad else (0, 0)
    down, across = (
        ((landings >= -margin) & (landings < length + margin)).sum(1)
        for landings, length, margin in zip(sliding.landings(size), x.shape[1:3], margins, strict=True)
    )
    counts = down[:, None] * across
    if divisor_override or counts.min() == counts.max():
        return _window_sums(x, sliding, size, 1 / (divisor_override or int(counts.max())))
    return _window_sums(x, sliding, size, 1.0) / x.builder.constant(counts[..., None].to(FLOAT))


def _spans(firsts: Tensor, lasts: Tensor) -> Tensor:
    """A row of positions from each first to its last. A shorter one repeats its last."""
    return (firsts[:, None] + torch.arange(int((lasts - firsts).max()) + 1)).minimum(lasts[:, None])


def _adaptive_spans(length: int, count: int) -> Tensor:
    edges = torch.arange(count + 1) * length
    return _spans(edges[:-1] // count, (edges[1:] - 1) // count)


def _repeats(spans: Tensor) -> Tensor:
    """How often each position stands in its row."""
    is_last = spans == spans[:, -1:]
    return is_last.sum(1, keepdim=True).where(is_last, 1).to(FLOAT)


def _blend(x: Value, axis: int, spans: Tensor, weights: Tensor) -> Value:
    """Repeats share their position's weight, since a weight of zero would turn an infinity into NaN."""
    picked = take(x, axis, spans)
    shares = (weights / _repeats(spans)).reshape(*spans.shape, *[1] * (3 - axis))
    return sum_over(picked * x.builder.constant(shares), (axis + 1,)).select(axis + 1, 0)


def _even_taps(x: Value, size: Shape) -> list[int]:
    """The size of windows that tile the image, if there is one."""
    taps = [length // count for length, count in zip(x.shape[1:3], size, strict=True)]
    return taps if prod(taps) * prod(size) == prod(x.shape[1:3]) else []


@lowers_image(1, F.adaptive_avg_pool1d)
@lowers_image(2, F.adaptive_avg_pool2d)
def adaptive_average_pool(axes: int, size: Shape, x: Value, output_size: Any = None) -> Value:
    if size == (1, 1):
        return mean_over(x, (1, 2))
    if taps := _even_taps(x, size):
        return _window_sums(x, window(2, taps, taps, 0, 1), size, 1 / prod(taps))
    for axis, count in enumerate(size, start=1):
        if count != x.shape[axis]:
            spans = _adaptive_spans(x.shape[axis], count)
            x = _blend(x, axis, spans, 1 / (spans[:, -1:] - spans[:, :1] + 1).to(FLOAT))
    return x


@lowers_image(1, F.adaptive_max_pool1d, F.adaptive_max_pool1d_with_indices)
@lowers_image(2, F.adaptive_max_pool2d, F.adaptive_max_pool2d_with_indices)
def adaptive_max_pool(
    axes: int, size: Shape, x: Value, output_size: Any, return_indices: bool = False
) -> Value | tuple[Value, Value]:
    pixels = None
    if not _even_taps(x, size):  # then the windows are copied out, side by side
        down, across = (_adaptive_spans(*each).flatten() for each in zip(x.shape[1:3], size, strict=True))
        pixels = x.builder.constant(down[:, None] * x.shape[2] + across)
        x = take(x.reshape(x.shape[0], -1, x.shape[3]), 1, pixels)
    found = max_pool(2, size, x, _even_taps(x, size), return_indices=return_indices)
    return (found[0], take(pixels.reshape(-1), 0, found[1])) if pixels and return_indices else found


@lru_cache(256)
def _resizing(shape: Shape, axis: int, options: Any) -> tuple[Tensor, Tensor]:
    """The positions and weights along one axis, from what PyTorch makes of each pixel alone."""
    length, settings = shape[axis], dict(options)
    require(length <= _LONGEST_RESIZED, f"an axis of more than {_LONGEST_RESIZED}")
    for name, other in (("size", 2), ("scale_factor", 1.0)):
        if (given := settings[name]) is not None:
            settings[name] = [other] * len(shape)
            settings[name][axis] = given[axis] if isinstance(given, tuple) else given
    lines = torch.eye(length, dtype=FLOAT)[:, None]
    probe = lines if len(shape) == 1 else torch.stack([lines, lines], 3 - axis)
    found = F.interpolate(probe, **settings)
    matrix = (found if len(shape) == 1 else found.select(3 - axis, 0))[:, 0].T
    used = (matrix != 0).int()
    spans = _spans(used.argmax(1), length - 1 - used.flip(1).argmax(1))
    return spans, matrix.gather(1, spans)


@lowers_image(None, F.interpolate)
def interpolate(axes: int, wanted: Shape, x: Value, **options: Any) -> Value:
    if options["mode"] == "area":
        return adaptive_average_pool(axes, wanted, x)
    lengths = x.shape[3 - axes : 3]
    settings = tuple([(k, tuple(v) if isinstance(v, list | tuple) else v) for k, v in options.items()])
    for axis in range(3 - axes, 3):
        spans, weights = _resizing(lengths, axis + axes - 3, settings)
        if options["mode"].startswith("nearest"):
            x = take(x, axis, spans[:, 0].clone())
        else:
            x = _blend(x, axis, spans.clone(), weights)
    return x
