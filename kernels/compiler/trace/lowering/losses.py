"""The loss functions of torch.nn.functional."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch.nn.functional as F

from ...ir.graph import FLOAT
from ...ops.movement import gather, take
from ...ops.reductions import mean_over, sum_over
from ...ops.rows import softmax
from ...ops.value import Value
from .table import lowers, require
from .transcendental import xlogy


def _sum(x: Value) -> Value:
    return sum_over(x, range(x.rank)).reshape()


def _reduced(losses: Value, reduction: str) -> Value:
    if reduction == "none":
        return losses
    return _sum(losses) if reduction == "sum" else mean_over(losses, range(losses.rank)).reshape()


def _weighted(losses: Value, weight: Value | None, reduction: str) -> Value:
    if weight and reduction == "mean":
        return _sum(losses * weight) / _sum(weight)
    return _reduced(losses * weight if weight else losses, reduction)


def _loss(function: Callable[..., Any]) -> Callable[[Callable[..., Value]], Callable[..., Value]]:
    """Registers a rule that need not know of the deprecated `size_average` and `reduce`."""

    def register(rule: Callable[..., Value]) -> Callable[..., Value]:
        @lowers(function)
        @wraps(rule)
        def lower(*args: Any, size_average: Any = None, reduce: Any = None, **kwargs: Any) -> Value:
            require(size_average is None and reduce is None, "size_average or reduce")
            return rule(*args, **kwargs)

        return rule

    return register


@_loss(F.mse_loss)
def mse(x: Value, target: Value, reduction: str = "mean", weight: Value | None = None) -> Value:
    error = x - target
    return _weighted(error * error, weight, reduction)


@_loss(F.l1_loss)
def l1(x: Value, target: Value, reduction: str = "mean", weight: Value | None = None) -> Value:
    return _weighted((x - target).apply("abs"), weight, reduction)


@_loss(F.huber_loss)
def huber(
    x: Value, target: Value, reduction: str = "mean", delta: float = 1.0, weight: Value | None = None
) -> Value:
    error = x - target
    size = error.apply("abs")
    far = size > delta
    near = far.where(0.0, error)  # or the branch not taken would multiply an infinity by zero
    losses = far.where((size - 0.5 * delta) * delta, near * near * 0.5)
    return _reduced(losses * weight if weight else losses, reduction)


@_loss(F.smooth_l1_loss)
def smooth_l1(x: Value, target: Value, reduction: str = "mean", beta: float = 1.0) -> Value:
    return huber(x, target, reduction, beta) / beta if beta else l1(x, target, reduction)


@_loss(F.binary_cross_entropy_with_logits)
def bce_with_logits(
    x: Value,
    target: Value,
    weight: Value | None = None,
    reduction: str = "mean",
    pos_weight: Value | None = None,
) -> Value:
    surprise = -x.apply("log_sigmoid")
    losses = (1.0 - target) * x + (surprise * ((pos_weight - 1.0) * target + 1.0) if pos_weight else surprise)
    return _reduced(losses * weight if weight else losses, reduction)


@_loss(F.binary_cross_entropy)
def bce(x: Value, target: Value, weight: Value | None = None, reduction: str = "mean") -> Value:
    losses = x.apply("bce", target)
    return _reduced(losses * weight if weight else losses, reduction)


@_loss(F.kl_div)
def kl_divergence(x: Value, target: Value, reduction: str = "mean", log_target: bool = False) -> Value:
    losses = target.apply("exp") * (target - x) if log_target else xlogy(target, target) - target * x
    return _sum(losses) / x.shape[0] if reduction == "batchmean" else _reduced(losses, reduction)


def _classes_last(x: Value) -> Value:
    return x.move(min(1, x.rank - 1), -1)


def _labelled(
    log_p: Value, labels: Value, weight: Value | None, ignore_index: int, reduction: str, smoothing: float
) -> Value:
    counted = labels.apply("ne", ignore_index)
    labels = counted.where(labels, 0)
    losses = -gather(log_p, -1, labels.unsqueeze(-1)).select(-1, 0)
    shares = counted.to(FLOAT)
    if weight:
        shares = shares * take(weight, 0, labels)
        losses = losses * shares
    if smoothing:
        spread = sum_over(log_p * weight if weight else log_p, (-1,)).select(-1, 0)
        losses = losses * (1.0 - smoothing) - spread * (smoothing / log_p.shape[-1])
    losses = counted.where(losses, 0.0)
    return _sum(losses) / _sum(shares) if reduction == "mean" else _reduced(losses, reduction)


@_loss(F.nll_loss)
def nll(
    x: Value, target: Value, weight: Value | None = None, ignore_index: int = -100, reduction: str = "mean"
) -> Value:
    return _labelled(_classes_last(x), target, weight, ignore_index, reduction, 0.0)


@_loss(F.cross_entropy)
def cross_entropy(
    x: Value,
    target: Value,
    weight: Value | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Value:
    log_p = softmax(_classes_last(x), -1, logarithm=True)
    if target.dtype != FLOAT:
        return _labelled(log_p, target, weight, ignore_index, reduction, label_smoothing)
    shares = _classes_last(target)
    if label_smoothing:
        shares = shares * (1.0 - label_smoothing) + label_smoothing / log_p.shape[-1]
    return _reduced(
        -sum_over(log_p * (shares * weight if weight else shares), (-1,)).select(-1, 0), reduction
    )
