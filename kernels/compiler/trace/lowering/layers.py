"""Linear, normalisation and recurrent layers."""

from collections.abc import Sequence
from functools import partial
from math import nan, prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...ir.graph import FLOAT
from ...ops import recurrent, rows
from ...ops.draws import dropout
from ...ops.movement import concatenate
from ...ops.products import matmul, times_matrix
from ...ops.reductions import mean_over
from ...ops.relayout import relaid
from ...ops.value import Value
from .rules import Updated, composes, lowers, require
from .sparse_products import as_sparse, sparse_matmul


@lowers(F.linear)
def linear(input: Value, weight: Value, bias: Value | None = None) -> Value:
    if weight.rank == 2 and (sparse := as_sparse(input)) is not None:
        return sparse_matmul(sparse, weight.transpose()) + (bias or 0.0)
    if weight.rank == 2 and (bias is None or bias.rank <= 1):
        return times_matrix(input, weight.transpose(), bias)
    return matmul(input, weight.transpose() if weight.rank == 2 else weight) + (bias or 0.0)


def _normalized(
    x: Value, shape: Sequence[int], weight: Value | None, bias: Value | None, eps: float, centre: bool
) -> Value:
    flat = x.reshape(*x.shape[: x.rank - len(shape)], prod(shape))
    if centre and flat.shape[-1] == 1:  # the kernel's gradient would be its rounding, divided by sqrt(eps)
        return (x * 0.0 * (weight or 1.0) + (bias or 0.0)) if eps else x * nan
    return rows.normalize(flat, weight, bias, float(eps), centre).reshape(*x.shape)


@lowers(F.layer_norm)
def layer_norm(
    x: Value,
    normalized_shape: Sequence[int],
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
) -> Value:
    return _normalized(x, normalized_shape, weight, bias, eps, centre=True)


@lowers(F.rms_norm, torch.rms_norm)
def rms_norm(
    x: Value, normalized_shape: Sequence[int], weight: Value | None = None, eps: float | None = None
) -> Value:
    eps = torch.finfo(FLOAT).eps if eps is None else eps
    return _normalized(x, normalized_shape, weight, None, eps, centre=False)


@composes(F.local_response_norm)
def local_response_norm(
    x: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Tensor:
    squares = F.pad(x * x, (0, 0) * (x.ndim - 2) + (size // 2, (size - 1) // 2))
    total = sum([squares.narrow(1, n, x.shape[1]) for n in range(1, size)], squares.narrow(1, 0, x.shape[1]))
    return x / (total * (alpha / size) + k) ** beta


def _affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    x = x * weight.along(1, x.rank) if weight else x
    return x + bias.along(1, x.rank) if bias else x


@lowers(F.group_norm)
def group_norm(
    x: Value, num_groups: int, weight: Value | None = None, bias: Value | None = None, eps: float = 1e-5
) -> Value:
    groups = rows.normalize(x.reshape(x.shape[0], num_groups, -1), None, None, float(eps), centre=True)
    return _affine(groups.reshape(*x.shape), weight, bias)


def _normalized_channels(
    per_sample: bool,
    x: Value,
    running_mean: Value | None = None,
    running_var: Value | None = None,
    weight: Value | None = None,
    bias: Value | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Updated:
    if not training:
        assert running_mean and running_var
        scale = 1.0 / (running_var.along(1, x.rank) + eps).apply("sqrt")
        return Updated(_affine((x - running_mean.along(1, x.rank)) * scale, weight, bias), [])
    last = x.move(1, -1)
    grouped = last.reshape(x.shape[0] if per_sample else 1, -1, x.shape[1])
    count, writes = grouped.shape[1], []
    require(count > 1, "BatchNorm on a batch of one")
    result, means, variances = rows.normalize_channels(grouped, weight, bias, float(eps))
    with x.builder.grad_mode(False):
        for running, new in ((running_mean, means), (running_var, variances * (count / (count - 1)))):
            if running:
                average = mean_over(new, (0,)) if per_sample else new
                writes.append((running, running * (1.0 - momentum) + average.reshape(-1) * momentum))
    result = result.reshape(*last.shape).move(-1, 1)
    stays_last = x.rank > 3 and not per_sample and not x.is_contiguous and x.order == result.order
    return Updated(result if stays_last else relaid(result, tuple(range(x.rank))), writes)


lowers(F.batch_norm, varies=True)(partial(_normalized_channels, False))


@lowers(F.instance_norm, varies=True)
def instance_norm(x: Value, *, use_input_stats: bool = True, **others: Any) -> Updated:
    return _normalized_channels(True, x, training=use_input_stats, **others)


def _recurrent_layers(
    cell: int,
    x: Value,
    state: Any,
    parameters: Sequence[Value],
    has_biases: bool,
    layers: int,
    drop: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Value, ...]:
    require(isinstance(has_biases, bool), "a packed sequence")
    each, directions = 4 if has_biases else 2, 2 if bidirectional else 1
    require(len(parameters) == each * layers * directions, "an LSTM with projections")
    hidden, memory = state if cell == recurrent.LSTM else (state, None)
    hidden = None if hidden.is_known_zero() else hidden
    x = x if batch_first else x.transpose(0, 1)
    last_hidden, last_memory = [], []
    for layer in range(layers):
        outputs = []
        x = dropout(x, drop if layer and training else 0.0)
        for reverse in range(directions):
            index = layer * directions + reverse
            weights = recurrent.Weights(*parameters[index * each : (index + 1) * each])
            start = hidden and hidden.select(0, index), memory and memory.select(0, index)
            states, final = recurrent.recurrent(cell, x, weights, *start, reverse=bool(reverse))
            outputs.append(states)
            last_hidden.append(states.select(1, 0 if reverse else -1).unsqueeze(0))
            last_memory += [final.unsqueeze(0)] if final else []
        x = concatenate(outputs, 2) if bidirectional else outputs[0]
    finals = [concatenate(parts, 0) for parts in (last_hidden, last_memory) if parts]
    return x if batch_first else x.transpose(0, 1), *finals


def _recurrent_cell(cell: int, x: Value, state: Any, *parameters: Any) -> Any:
    hidden, memory = state if cell == recurrent.LSTM else (state, None)
    states, final = recurrent.recurrent(cell, x.unsqueeze(1), recurrent.Weights(*parameters), hidden, memory)
    return (states.select(1, 0), final) if final else states.select(1, 0)


for _cell, _name in enumerate(recurrent.CELLS):
    lowers(_name, varies=True)(partial(_recurrent_layers, _cell))
    lowers(_name + "_cell")(partial(_recurrent_cell, _cell))
