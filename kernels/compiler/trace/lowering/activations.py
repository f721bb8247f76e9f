"""Activation functions."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from ....modes import body_of
from ...ir.graph import FLOAT
from ...ops import rows
from ...ops.value import Operand, Value
from .rules import composes, lowers, require_float32

lowers("relu", F.relu)(lambda x: x.apply("relu"))
lowers(F.silu)(lambda x: x.apply("silu"))
lowers(F.logsigmoid)(lambda x: x.apply("log_sigmoid"))
lowers(F.softsign)(lambda x: x / (x.apply("abs") + 1.0))
lowers(F.tanhshrink)(lambda x: x - x.apply("tanh"))
lowers(F.threshold, "threshold")(lambda x, threshold, value: (x <= threshold).where(value, x))


@lowers(F.leaky_relu, F.leaky_relu_)
def leaky_relu(x: Value, negative_slope: Operand = 0.01) -> Value:
    positive = x > 0.0
    learned = isinstance(negative_slope, Value)  # its gradient must not see an infinite x times zero
    return positive.where(x, (positive.where(0.0, x) if learned else x) * negative_slope)


@lowers("prelu")
def prelu(x: Value, weight: Value) -> Value:
    return leaky_relu(x, weight.reshape(-1, *[1] * (x.rank - 2))).reshape(*x.shape)


@lowers(F.elu, F.elu_)
def elu(x: Value, alpha: float = 1.0) -> Value:
    return x.apply("elu", float(alpha))


@lowers(F.celu, "celu")
def celu(x: Value, alpha: float = 1.0) -> Value:
    scaled = x / alpha
    return elu(scaled) * alpha if alpha > 0 else (x > 0.0).where(x, scaled.apply("expm1") * alpha)


@lowers(F.hardtanh, F.hardtanh_)
def hardtanh(x: Value, min_val: float = -1.0, max_val: float = 1.0) -> Value:
    return (x <= min_val).where(min_val, (x >= max_val).where(max_val, x))


@lowers(F.hardsigmoid)
def hardsigmoid(x: Value) -> Value:
    return (hardtanh(x, -3.0, 3.0) + 3.0) * (1 / 6)


@lowers(F.gelu)
def gelu(x: Value, approximate: str = "none") -> Value:
    if approximate == "none":
        return x.apply("gelu")
    return x * (x * (x * x * 0.044715 + 1.0) * math.sqrt(8 / math.pi)).apply("sigmoid")


@lowers(F.softplus)
def softplus(x: Value, beta: float = 1.0, threshold: float = 20.0) -> Value:
    if beta == 1 and threshold >= 20:  # beyond that, it rounds to x anyway, and its slope to 1
        return -(-x).apply("log_sigmoid")
    return (x * beta > threshold).where(x, (x * -beta).apply("log_sigmoid") * (-1.0 / beta))


@lowers(F.glu)
def glu(x: Value, dim: int = -1) -> Value:
    half = x.shape[dim] // 2
    return x.narrow(dim, 0, half) * x.narrow(dim, half, half).apply("sigmoid")


def _softmax(
    logarithm: bool, x: Value, dim: int | None = None, dtype: Any = None, _stacklevel: int = 0
) -> Value:
    require_float32(dtype)
    axis = int(x.rank not in (0, 1, 3)) if dim is None else dim
    return rows.softmax(x.to(FLOAT).atleast_1d(), axis, logarithm).reshape(*x.shape)


lowers("softmax", F.softmax, torch.special.softmax)(partial(_softmax, False))
lowers("log_softmax", F.log_softmax, torch.special.log_softmax)(partial(_softmax, True))
lowers(F.mish)(lambda x: x * softplus(x).apply("tanh"))
lowers(F.relu6)(lambda x: hardtanh(x, 0.0, 6.0))
lowers(F.hardswish)(lambda x: x * hardsigmoid(x))
lowers(F.selu, "selu")(lambda x: elu(x, 1.6732632423543772) * 1.0507009873554805)
lowers("hardshrink")(lambda x, lambd=0.5: (x.apply("abs") <= lambd).where(0.0, x))
lowers(F.softshrink)(lambda x, lambd=0.5: (x.apply("abs") <= lambd).where(0.0, x - x.apply("sign") * lambd))
composes(F.softmin)(body_of(F.softmin))
