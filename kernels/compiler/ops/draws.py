"""Random tensors. Each call in a step has a stream of its own."""

from math import prod

import torch

from ..ir.strides import Shape, inverse
from .table import Result, define
from .value import Builder, Value

for _name in ("uniform", "normal", "dropout_mask"):
    define(_name, lambda size, **_: [Result(size)])
define("permutation", lambda size, **_: [Result(size, torch.int64)])


def draw(builder: Builder, distribution: str, shape: Shape, **settings: float) -> Value:
    """`distribution` is uniform, normal, dropout_mask (with `p`) or permutation."""
    if prod(shape) >= 2**32:
        raise NotImplementedError("2^32 random numbers in one call")
    (flat,) = builder.emit(distribution, size=(prod(shape),), stream=builder.draws, **settings)
    builder.draws += 1
    return flat.reshape(*shape)


def draw_like(x: Value, distribution: str, **settings: float) -> Value:
    """Laid out in memory like x."""
    return draw(x.builder, distribution, x.permute(x.order).shape, **settings).permute(inverse(x.order))


def dropout(x: Value, p: float) -> Value:
    return x * draw_like(x, "dropout_mask", p=float(p)) if p > 0 else x
