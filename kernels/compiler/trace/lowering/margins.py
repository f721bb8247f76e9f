"""Losses on margins, distances and likelihoods."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ....modes import body_of
from .losses import lowers_loss
from .rules import composes

for _name in ("multilabel_soft_margin_loss", "triplet_margin_with_distance_loss", "linear_cross_entropy"):
    if hasattr(F, _name):  # the last came with PyTorch 2.13
        composes(getattr(F, _name))(body_of(getattr(F, _name)))


def _reducing(function: Callable[..., Any]) -> Callable[[Callable[..., Tensor]], None]:
    """Registers a rule that gives one loss for each element or sample."""

    def register(each: Callable[..., Tensor]) -> None:
        @lowers_loss(function, in_pytorch=True)
        def reduced(*args: Any, reduction: str, **named: Any) -> Tensor:
            losses = each(*args, **named)
            return losses if reduction == "none" else getattr(losses, reduction)()

    return register


@_reducing(F.soft_margin_loss)
def soft_margin(x: Tensor, target: Tensor) -> Tensor:
    return (-x * target).exp().log1p()


@_reducing(F.margin_ranking_loss)
def margin_ranking(first: Tensor, second: Tensor, target: Tensor, margin: float) -> Tensor:
    return (-target * (first - second) + margin).clamp_min(0)


@_reducing(F.hinge_embedding_loss)
def hinge_embedding(x: Tensor, target: Tensor, margin: float) -> Tensor:
    return (margin - x).clamp_min(0).where(target != 1, 0.0) + x.where(target != -1, 0.0)


@_reducing(F.cosine_embedding_loss)
def cosine_embedding(a: Tensor, b: Tensor, target: Tensor, margin: float) -> Tensor:
    cosine = (a * b).sum(-1) / (((a * a).sum(-1) + 1e-12) * ((b * b).sum(-1) + 1e-12)).sqrt()
    return (1 - cosine).where(target == 1, 0.0) + (cosine - margin).clamp_min(0).where(target == -1, 0.0)


@_reducing(F.triplet_margin_loss)
def triplet_margin(
    anchor: Tensor, positive: Tensor, negative: Tensor, margin: float, p: float, eps: float, swap: bool
) -> Tensor:
    near, far = (F.pairwise_distance(anchor, other, p, eps) for other in (positive, negative))
    if swap:
        far = far.minimum(F.pairwise_distance(positive, negative, p, eps))
    return (margin + near - far).clamp_min(0)


@_reducing(F.multi_margin_loss)
def multi_margin(x: Tensor, target: Tensor, p: int, margin: float, weight: Tensor | None) -> Tensor:
    scores, labels = torch.atleast_2d(x), target.reshape(-1, 1)
    excess = margin - scores.gather(1, labels) + scores
    counted = (excess > 0) & (labels != torch.arange(scores.shape[1]))
    losses = excess.where(counted, 0.0).pow(p).sum(1) / scores.shape[1]
    return (losses if weight is None else losses * weight[labels[:, 0]]).reshape(target.shape)


@_reducing(F.poisson_nll_loss)
def poisson_nll(x: Tensor, target: Tensor, log_input: bool, full: bool, eps: float) -> Tensor:
    losses = x.exp() - target * x if log_input else x - target * (x + eps).log()
    if not full:
        return losses
    stirling = target * target.log() - target + 0.5 * (2 * math.pi * target).log()
    return losses + stirling.masked_fill(target <= 1, 0)


@_reducing(F.gaussian_nll_loss)
def gaussian_nll(x: Tensor, target: Tensor, var: Tensor | float, full: bool, eps: float) -> Tensor:
    var = var if isinstance(var, Tensor) else torch.tensor(float(var))
    torch._assert_async(torch._is_all_true(~(var < 0)), "var has negative entry/entries")
    var = var.unsqueeze(-1) if var.shape == x.shape[:-1] else var
    var = var.detach().clamp(min=eps) + (var - var.detach())  # the bound does not stop the gradient
    return 0.5 * (var.log() + (x - target) ** 2 / var + full * math.log(2 * math.pi))
