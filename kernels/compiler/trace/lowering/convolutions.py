"""Convolutions, and the calls that cut an image into patches or put it together."""

from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ir.strides import Shape
from ...ops.movement import concatenate, sum_by_index, take
from ...ops.value import Value
from ...ops.windows import Window, convolve, turned
from .rules import composes, lowers, require
from .spatial import as_image, lowers_image, per_axis, window


def _grouped(x: Value, weights: Value, bias: Value | None, sliding: Window, size: Shape) -> Value:
    channels, copies = x.shape[3], weights.shape[3] // x.shape[3]
    if weights.shape[0] == 1 < min(channels, copies):  # with its channels repeated, it is depthwise
        x = x.unsqueeze(4).expand((*x.shape, copies)).reshape(*x.shape[:3], channels * copies)
    return convolve(x, weights, bias, sliding, size)


@lowers_image(1, F.conv1d)
@lowers_image(2, F.conv2d)
def convolution(
    axes: int,
    size: Shape,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Value:
    taps = weight.shape[2:]
    if isinstance(padding, str):  # an odd rest goes to the far end, where the size alone accounts for it
        spans = zip(taps, per_axis(dilation, axes, 1)[-axes:], strict=True)
        padding = [(n - 1) * gap // 2 if padding == "same" else 0 for n, gap in spans]
    weights = as_image(weight, axes).transpose(0, 3)
    return _grouped(x, weights, bias, window(axes, taps, stride, padding, dilation), size)


@composes(F.conv3d)
def convolution_of_volumes(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    """A convolution of images: each output's depth is a sample, and each tap along the depth a channel."""
    (step, *stride), (gap, *dilation) = per_axis(stride, 3, 1), per_axis(dilation, 3, 1)
    span = (weight.shape[2] - 1) * gap
    if isinstance(padding, str):
        margins = (span // 2, span - span // 2) if padding == "same" else (0, 0)
    else:
        margin, *padding = per_axis(padding, 3, 0)
        margins = margin, margin
    volumes = x.reshape(-1, *x.shape[-4:])
    volumes = F.pad(volumes, (0, 0, 0, 0, *margins)) if any(margins) else volumes
    slabs = volumes.unfold(2, span + 1, step)[..., ::gap].permute(0, 2, 3, 4, 1, 5)  # channels last
    images = slabs.flatten(4).flatten(0, 1).permute(0, 3, 1, 2)
    result = F.conv2d(images, weight.flatten(1, 2), bias, stride, padding, dilation, groups)
    result = result.unflatten(0, slabs.shape[:2]).transpose(1, 2).contiguous()
    return result if x.ndim == 5 else result[0]


@lowers_image(1, F.conv_transpose1d)
@lowers_image(2, F.conv_transpose2d)
def transposed_convolution(
    axes: int,
    size: Shape,
    x: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Value:
    weights = turned(as_image(weight, axes).transpose(0, 3), groups)
    return _grouped(x, weights, bias, window(axes, weight.shape[2:], stride, padding, dilation, True), size)


def _patches(size: Shape, *settings: Any) -> torch.Tensor:
    """[tap, window] -> the pixel's number in an image of that size. In the padding, one past the last."""
    from_one = torch.arange(1, prod(size) + 1, dtype=torch.float64).reshape(1, *size)
    return (F.unfold(from_one, *settings).long() - 1) % (prod(size) + 1)


@lowers(F.unfold)
def unfold(x: Value, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1) -> Value:
    pixels = x.reshape(*x.shape[:-2], -1)
    if any(per_axis(padding, 2, 0)):
        pixels = concatenate([pixels, pixels.narrow(-1, 0, 1).zeros()], -1)
    patches = take(pixels, -1, _patches(x.shape[-2:], kernel_size, dilation, padding, stride))
    return patches.reshape(*x.shape[:-3], -1, patches.shape[-1])


@lowers(F.fold)
def fold(
    x: Value, output_size: Any, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1
) -> Value:
    require(x.dtype == torch.float32, f"a tensor in {x.dtype}")
    size = per_axis(output_size, 2, 1)
    index = x.builder.constant(_patches(size, kernel_size, dilation, padding, stride)).flatten()
    patches = x.reshape(-1, index.size, 1)
    sums = sum_by_index(patches, index.expand(patches.shape[:2]), prod(size) + 1)
    return sums.narrow(1, 0, prod(size)).reshape(*x.shape[:-2], -1, *size)


@lowers_image(2, F.pixel_shuffle)
def pixel_shuffle(axes: int, size: Shape, x: Value, upscale_factor: int) -> Value:
    blocks = x.reshape(*x.shape[:3], -1, upscale_factor, upscale_factor)
    return blocks.permute((0, 1, 4, 2, 5, 3)).clone().reshape(x.shape[0], *size, -1)


@lowers_image(2, F.pixel_unshuffle)
def pixel_unshuffle(axes: int, size: Shape, x: Value, downscale_factor: int) -> Value:
    blocks = x.reshape(x.shape[0], size[0], downscale_factor, size[1], downscale_factor, -1)
    return blocks.permute((0, 1, 3, 5, 2, 4)).clone().reshape(x.shape[0], *size, -1)
