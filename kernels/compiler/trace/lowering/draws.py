"""Random draws and dropout."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ir.graph import FLOAT
from ...ops import draws
from ...ops.value import Builder, Operand, Value
from ..calls import listed
from .arithmetic import cast
from .rules import lowers, require, require_float32


def _fresh(
    distribution: str,
    builder: Builder,
    *lengths: Any,
    size: Any = None,
    dtype: Any = None,
    device: Any = None,
) -> Value:
    require_float32(dtype)
    return draws.draw(builder, distribution, tuple(listed(lengths) if size is None else size))


def _like(distribution: str, x: Value, *, dtype: Any = None, device: Any = None) -> Value:
    require_float32(dtype or x.dtype)
    return draws.draw_like(x, distribution)


lowers(torch.rand, varies=True, takes_builder=True)(partial(_fresh, "uniform"))
lowers(torch.randn, varies=True, takes_builder=True)(partial(_fresh, "normal"))
lowers(torch.rand_like, varies=True)(partial(_like, "uniform"))
lowers(torch.randn_like, varies=True)(partial(_like, "normal"))
lowers(torch._standard_gamma, varies=True)(draws.gamma)
lowers(torch._sample_dirichlet, varies=True)(draws.dirichlet)
lowers(Tensor.uniform_, varies=True)(lambda x, low=0.0, to=1.0: _like("uniform", x) * (to - low) + low)
lowers(Tensor.normal_, varies=True)(lambda x, mean=0.0, std=1.0: _like("normal", x) * std + mean)


@lowers(torch.randperm, varies=True, takes_builder=True)
def randperm(builder: Builder, n: int, *, dtype: Any = None, device: Any = None) -> Value:
    return cast(draws.draw(builder, "permutation", (n,)), dtype or torch.int64)


@lowers(torch.randint, varies=True, takes_builder=True)
def randint(builder: Builder, *given: Any, dtype: Any = None, device: Any = None, **named: Any) -> Value:
    rest = [named.pop(name) for name in ("low", "high", "size") if name in named]
    require(not named, "these arguments")
    arguments: list[Any] = [0, *given, *rest]
    low, high, size = arguments[-3:]
    require(high - low <= 2**16, "random integers from more than 65,536 values")
    steps = (draws.draw(builder, "uniform", tuple(size)) * float(high - low)).apply("floor")
    return cast(steps.to(torch.int64) + low, dtype or torch.int64)


@lowers(torch.normal, varies=True, takes_builder=True)
def normal(
    builder: Builder, mean: Operand, std: Operand = 1.0, size: Any = None, *, device: Any = None
) -> Value:
    if size is None:
        sizes = [x.shape for x in (mean, std) if isinstance(x, Value)]
        size = max(sizes, key=len)
        require(all(shape == size for shape in sizes), "a mean and a std of different shapes")
    sample = draws.draw(builder, "normal", tuple(size)) * std + mean
    return sample.with_flat_gradient(mean, std)


@lowers(torch.bernoulli, Tensor.bernoulli, varies=True)
def bernoulli(x: Value, p: Operand | None = None) -> Value:
    chance = x if p is None else p
    return (draws.draw_like(x, "uniform") < chance).to(x.dtype).with_flat_gradient(x, chance)


@lowers(F.dropout, varies=True)
def dropout(x: Value, p: float = 0.5, training: bool = True) -> Value:
    return draws.dropout(x, p if training else 0.0)


def _channel_dropout(spatial: int, x: Value, p: float = 0.5, training: bool = True) -> Value:
    """dropout2d reads three axes as batch, channel and length, like dropout1d."""
    require(x.rank >= 2 and x.dtype == FLOAT, "channel dropout without channels")
    if not training or p == 0:
        return x
    own = 2 if x.rank == spatial + 2 or spatial == 2 else 1
    return x * draws.draw(x.builder, "dropout_mask", (*x.shape[:own], *[1] * (x.rank - own)), p=float(p))


for _spatial, _function in enumerate((F.dropout1d, F.dropout2d, F.dropout3d), start=1):
    lowers(_function, varies=True)(partial(_channel_dropout, _spatial))
lowers(torch.dropout, varies=True)(lambda x, p, train: dropout(x, p, train))
lowers(Tensor.bernoulli_, varies=True)(lambda x, p=0.5: bernoulli(x, p))
