"""The loss functions of torch.nn.functional. They hand over their defaults too."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F

from ...ir.graph import FLOAT
from ...ops.movement import gather, take
from ...ops.reductions import mean_over, sum_of, sum_over
from ...ops.rows import softmax
from ...ops.value import Value
from .rules import Function, lowers, require
from .transcendental import xlogy


def _reduced(losses: Value, reduction: str, weight: Value | None = None) -> Value:
    losses = losses * weight if weight else losses
    if reduction == "none":
        return losses
    return sum_of(losses) if reduction == "sum" else mean_over(losses, range(losses.rank)).reshape()


def _averaged_by(weight: Value | None, losses: Value, reduction: str) -> Value:
    """Its mean divides by the sum of the weights, not by their number."""
    if weight and reduction == "mean":
        return sum_of(losses * weight) / sum_of(weight)
    return _reduced(losses, reduction, weight)


def lowers_loss(function: Callable[..., Any], **facts: bool) -> Callable[[Function], Function]:
    """Registers a rule that need not know of the deprecated `size_average` and `reduce`."""

    def register(rule: Function) -> Function:
        @lowers(function, **facts)
        def lower(*args: Any, size_average: Any = None, reduce: Any = None, **kwargs: Any) -> Any:
            require(size_average is None and reduce is None, "size_average or reduce")
            return rule(*args, **kwargs)

        return rule

    return register


@lowers_loss(F.mse_loss)
def mse(x: Value, target: Value, reduction: str, weight: Value | None = None) -> Value:
    error = x - target
    return _averaged_by(weight, error * error, reduction)


@lowers_loss(F.l1_loss)
def l1(x: Value, target: Value, reduction: str, weight: Value | None = None) -> Value:
    return _averaged_by(weight, (x - target).apply("abs"), reduction)


@lowers_loss(F.huber_loss)
def huber(x: Value, target: Value, reduction: str, delta: float, weight: Value | None = None) -> Value:
    error = x - target
    size = error.apply("abs")
    far = size > delta
    near = far.where(0.0, error)  # or the branch not taken would multiply an infinity by zero
    return _reduced(far.where((size - 0.5 * delta) * delta, near * near * 0.5), reduction, weight)


@lowers_loss(F.smooth_l1_loss)
def smooth_l1(x: Value, target: Value, reduction: str, beta: float) -> Value:
    return huber(x, target, reduction, beta) / beta if beta else l1(x, target, reduction)


@lowers_loss(F.binary_cross_entropy_with_logits)
def bce_with_logits(
    x: Value, target: Value, weight: Value | None, reduction: str, pos_weight: Value | None
) -> Value:
    surprise = -x.apply("log_sigmoid")
    losses = (1.0 - target) * x + (surprise * ((pos_weight - 1.0) * target + 1.0) if pos_weight else surprise)
    return _reduced(losses, reduction, weight)


@lowers_loss(F.binary_cross_entropy)
def bce(x: Value, target: Value, weight: Value | None, reduction: str) -> Value:
    return _reduced(x.apply("bce", target), reduction, weight)


@lowers_loss(F.kl_div)
def kl_divergence(x: Value, target: Value, reduction: str, log_target: bool) -> Value:
    losses = target.apply("exp") * (target - x) if log_target else xlogy(target, target) - target * x
    return sum_of(losses) / x.shape[0] if reduction == "batchmean" else _reduced(losses, reduction)


def _classes_last(x: Value) -> Value:
    return x.move(min(1, x.rank - 1), -1)


def _labelled(
    log_p: Value, labels: Value, weight: Value | None, ignore_index: int, reduction: str, smoothing: float
) -> Value:
    labels = labels.widened()  # `ignore_index` does not wrap around for bytes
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
    return sum_of(losses) / sum_of(shares) if reduction == "mean" else _reduced(losses, reduction)


@lowers_loss(F.nll_loss)
def nll(x: Value, target: Value, weight: Value | None, ignore_index: int, reduction: str) -> Value:
    return _labelled(_classes_last(x), target, weight, ignore_index, reduction, 0.0)


@lowers_loss(F.cross_entropy)
def cross_entropy(
    x: Value, target: Value, weight: Value | None, ignore_index: int, reduction: str, label_smoothing: float
) -> Value:
    log_p = softmax(_classes_last(x), -1, logarithm=True)
    if target.dtype != FLOAT:
        return _labelled(log_p, target, weight, ignore_index, reduction, label_smoothing)
    shares = _classes_last(target)
    if label_smoothing:
        shares = shares * (1.0 - label_smoothing) + label_smoothing / log_p.shape[-1]
    losses = -sum_over(log_p * (shares * weight if weight else shares), (-1,))
    return _reduced(losses.select(-1, 0), reduction)
