"""Random tensors. Each call in a step has a stream of its own."""

from math import prod

import torch

from ..ir.strides import Shape, inverse
from .reductions import sum_over
from .rows import softmax
from .value import Builder, Value

_TINY = torch.finfo(torch.float32).tiny


def draw(builder: Builder, distribution: str, shape: Shape, *inputs: Value, **settings: float) -> Value:
    """`distribution` is uniform, normal, dropout_mask (with `p`), permutation or log_of_gamma."""
    if prod(shape) >= 2**32:
        raise NotImplementedError("2^32 random numbers in one call")
    (flat,) = builder.emit(distribution, *inputs, size=(prod(shape),), stream=builder.draws, **settings)
    builder.draws += 1
    return flat.reshape(*shape)


def draw_like(x: Value, distribution: str, **settings: float) -> Value:
    """Laid out in memory like x."""
    return draw(x.builder, distribution, x.permute(x.order).shape, **settings).permute(inverse(x.order))


def dropout(x: Value, p: float) -> Value:
    return x * draw_like(x, "dropout_mask", p=float(p)) if p > 0 else x


def _log_of_gamma(concentration: Value) -> Value:
    return draw(concentration.builder, "log_of_gamma", concentration.shape, concentration.detach().flatten())


def _slope(kernel: str, *operands: Value) -> Value:
    x, *concentrations = [each.detach().flatten() for each in operands]
    return x.emit(kernel, *concentrations).reshape(*operands[0].shape)


def gamma(concentration: Value) -> Value:
    """Bounded and differentiated as in PyTorch, like `dirichlet`."""
    x = _log_of_gamma(concentration).apply("exp").apply("maximum", _TINY)
    return x.with_gradient_of(concentration * _slope("gamma_slope", x, concentration))


def dirichlet(concentration: Value) -> Value:
    x = softmax(_log_of_gamma(concentration), -1).apply("maximum", _TINY).apply("minimum", 1 - 2.0**-24)
    others = sum_over(concentration, (-1,)) - concentration
    pull = concentration * _slope("beta_slope", x, concentration, others)
    return x.with_gradient_of(pull - x * sum_over(pull, (-1,)))
