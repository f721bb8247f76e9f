"""Random calls, written in PyTorch on top of simpler ones. The recorder and the audit both run these."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .lowering.rules import require

_SELU_FLOOR = -1.7580993408473766
_LARGEST_RACE = 2**24


def _inside_unit(shape: torch.Size) -> Tensor:
    """Never 0, which a grid of 2^24 values would give often enough to end a run through a logarithm."""
    return torch.rand(shape).clamp(min=2.0**-25)


def _exponential(shape: torch.Size, lambd: float = 1.0) -> Tensor:
    return torch.log1p(-_inside_unit(shape)) * (-1 / lambd)


def _cauchy(shape: torch.Size, median: float = 0.0, sigma: float = 1.0) -> Tensor:
    return torch.tan((_inside_unit(shape) - 0.5) * math.pi) * sigma + median


def _log_normal(shape: torch.Size, mean: float = 1.0, std: float = 2.0) -> Tensor:
    return (torch.randn(shape) * std + mean).exp()


def _geometric(shape: torch.Size, p: float) -> Tensor:
    return _exponential(shape, -math.log1p(-p)).ceil()


def _integers(shape: torch.Size, *bounds: Any, **named: Any) -> Tensor:
    require(bounds or named, "random integers without bounds")
    named["size"] = shape
    return torch.randint(*bounds, **named)


def _fill(draw: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return x.copy_(draw(x.shape, *args, **kwargs))


def _randint_like(x: Tensor, *bounds: int, dtype: Any = None, device: Any = None, **named: int) -> Tensor:
    return _integers(x.shape, *bounds, **named).to(dtype or x.dtype)


def _multinomial(weights: Tensor, num_samples: int, replacement: bool = False) -> Tensor:
    """A race: each class arrives after an exponential time, at the rate of its weight."""
    weights = weights.detach()
    require(weights.dtype == torch.float32, f"a tensor in {weights.dtype}")
    total = weights.sum(-1, keepdim=True)
    valid = torch._is_all_true((weights >= 0) & (weights < math.inf) & (total > 0))
    torch._assert_async(valid, "invalid multinomial distribution")
    if not replacement and num_samples > 1:
        return (weights / total / _exponential(weights.shape)).topk(num_samples).indices
    require(num_samples == 1 or num_samples * weights.numel() <= _LARGEST_RACE, "so many samples")
    rates = (weights / total).unsqueeze(-2).expand(*weights.shape[:-1], num_samples, -1)
    return (rates / _exponential(rates.shape)).argmax(-1)


def _gumbel_softmax(
    logits: Tensor, tau: Any = 1, hard: bool = False, eps: float = 1e-10, dim: int = -1
) -> Tensor:
    soft = ((logits - _exponential(logits.shape).log()) / tau).softmax(dim)
    if not hard:
        return soft
    return F.one_hot(soft.argmax(dim), soft.shape[dim]).movedim(-1, dim) - soft.detach() + soft


def _alpha_dropout(
    by_channel: bool, x: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False
) -> Tensor:
    """Dropped units take SELU's lowest value, and an affine map restores mean 0 and variance 1."""
    if not training or p == 0:
        return x
    if p == 1:
        result = x * 0
    else:
        kept = (torch.rand((*x.shape[:2], *[1] * (x.ndim - 2)) if by_channel else x.shape) >= p).float()
        gain = ((1 - p) * (1 + p * _SELU_FLOOR**2)) ** -0.5
        result = x * (kept * gain) + (1 - p - kept) * (gain * _SELU_FLOOR)
    return x.copy_(result) if inplace else result


def _rrelu(
    x: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, inplace: bool = False
) -> Tensor:
    slope = torch.rand(x.shape) * (upper - lower) + lower if training else (lower + upper) / 2
    factor = torch.where(x > 0, 1.0, slope)
    return x.mul_(factor) if inplace else x * factor


COMPOSITE_DRAWS: dict[Any, Callable[..., Tensor]] = {
    Tensor.exponential_: partial(_fill, _exponential),
    Tensor.cauchy_: partial(_fill, _cauchy),
    Tensor.log_normal_: partial(_fill, _log_normal),
    Tensor.geometric_: partial(_fill, _geometric),
    Tensor.random_: partial(_fill, _integers),
    torch.randint_like: _randint_like,
    torch.multinomial: _multinomial,
    Tensor.multinomial: _multinomial,
    F.gumbel_softmax: _gumbel_softmax,
    F.alpha_dropout: partial(_alpha_dropout, False),
    F.feature_alpha_dropout: partial(_alpha_dropout, True),
    F.rrelu: _rrelu,
    torch.rrelu: _rrelu,
}
