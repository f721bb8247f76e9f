"""Convolution and max pooling over [samples, height, width, channels].

Weights are [source channels of one group, height, width, result channels]. Every gradient is made of these
same operators, so they can be differentiated to any order.
"""

from math import prod
from typing import NamedTuple

import torch

from ..ir.strides import Shape
from .movement import gather
from .operators import define
from .products import operands_for
from .reductions import cumsum, sum_over
from .value import Call, Value


class Window(NamedTuple):
    """Along each axis, tap t joins position p of the result to p * stride - padding + t * dilation of the
    source. In a transposed window it is the other way round. What lies outside either counts for nothing.
    """

    taps_y: int
    stride_y: int
    padding_y: int
    dilation_y: int
    taps_x: int
    stride_x: int
    padding_x: int
    dilation_x: int
    transposed: bool = False

    def landings(self, size: Shape) -> list[torch.Tensor]:
        """For each axis of a result of that size: [position, tap] -> the position in the source."""
        return [
            torch.arange(length)[:, None] * stride - padding + torch.arange(taps) * dilation
            for length, (taps, stride, padding, dilation) in zip(size, (self[:4], self[4:8]), strict=True)
        ]


def _window_of(call: Call) -> Window:
    return Window(*[call.attributes[name] for name in Window._fields])


def convolve(
    x: Value, weights: Value, bias: Value | None, window: Window, size: Shape, operands: int | None = None
) -> Value:
    """`size` is the result's height and width. The last two inputs and the ReLU are for the fusion pass."""
    if operands is None:
        depth, *_, channels = weights.shape
        operands = operands_for(x.builder, depth, channels * depth // x.shape[3])
    settings = window._asdict() | {"relu": False, "operands": operands, "size": size}
    return x.emit("convolution", weights, bias, None, None, **settings)


def turned(weights: Value, groups: int) -> Value:
    """The weights that lead from the result's channels back to the source's."""
    each, height, width, channels = weights.shape
    by_group = weights.reshape(each, height, width, groups, channels // groups)
    return by_group.permute((4, 1, 2, 3, 0)).reshape(channels // groups, height, width, groups * each)


def _by_source(x: Value, weights: Value, g: Value, window: Window, operands: int) -> Value:
    back = window._replace(transposed=not window.transposed)
    return convolve(g, turned(weights, x.shape[3] // weights.shape[0]), None, back, x.shape[1:3], operands)


def _convolution_gradient(call: Call, g: Value) -> list[Value | None]:
    (x, weights, bias, _, _), window, operands = call.inputs, _window_of(call), call.attributes["operands"]
    by_bias = sum_over(g, (0, 1, 2)).reshape(-1) if bias and bias.tracked else None
    settings = window._asdict() | {"operands": operands, "size": weights.shape[:3]}
    by_weights = x.emit("convolution_weights", g, **settings) if weights.tracked else None
    return [_by_source(x, weights, g, window, operands) if x.tracked else None, by_weights, by_bias]


def _weights_gradient(call: Call, weights: Value) -> list[Value]:
    (x, g), window, operands = call.inputs, _window_of(call), call.attributes["operands"]
    by_x = _by_source(x, weights, g, window, operands)
    return [by_x, convolve(x, weights, None, window, g.shape[1:3], operands)]


def _products(x: Shape, y: Shape, weights: Shape) -> int:
    """As PyTorch counts them: a window at each position of the smaller image, its padding included."""
    return 2 * min(prod(x[:3]), prod(y[:3])) * prod(weights)


define(
    "convolution",
    gradient=_convolution_gradient,
    products=lambda x, weights, *others: _products(x, others[-1], weights),
)
define("convolution_weights", gradient=_weights_gradient, products=_products)


def max_pool(x: Value, window: Window, size: Shape) -> tuple[Value, Value]:
    """The maxima, and the number of the tap that each came from. Every window must meet the source."""
    maxima, taps = x.builder.emit("max_pool", x, **window._asdict(), size=size)
    return maxima, taps.detach()


def positions_of(taps: Value, window: Window, width: int) -> Value:
    """Where those taps land in a source of that width, counting its pixels row by row."""
    number = taps.to(torch.int64)
    down = number.apply("floor_divide", window.taps_x)
    across = number - down * window.taps_x
    ones = taps.builder.full((max(taps.shape[1:3]), 1, 1), 1, torch.int64)
    counts = cumsum(ones, 0) - 1  # no constant, since a gradient rule cannot add one
    rows, columns = counts.narrow(0, 0, taps.shape[1]), counts.narrow(0, 0, taps.shape[2]).transpose(0, 1)
    y = down * window.dilation_y + (rows * window.stride_y - window.padding_y)
    return y * width + across * window.dilation_x + (columns * window.stride_x - window.padding_x)


def _max_pool_gradient(call: Call, g: Value, _: None) -> list[Value]:
    settings = call.attributes | {"size": call.inputs[0].shape[1:3]}
    # Its kernel wants the gradient laid out like the taps.
    return g.builder.emit("max_pool_backward", g.contiguous(), call.outputs[1].detach(), **settings)


def _max_pool_backward_gradient(call: Call, g: Value) -> list[Value]:
    (_, taps), (samples, _, width, channels) = call.inputs, g.shape
    positions = positions_of(taps, _window_of(call), width).reshape(samples, -1, channels)
    return [gather(g.reshape(samples, -1, channels), 1, positions).reshape(*taps.shape)]


define("max_pool", gradient=_max_pool_gradient)
define("max_pool_backward", gradient=_max_pool_backward_gradient)
