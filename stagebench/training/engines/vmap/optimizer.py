"""The optimiser of a stack: one step for all its runs, each with its own rates, clip and divergence flag."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from stagebench.training.state import BuiltinOptimizer
from stagebench_kernels import _native


@dataclass(frozen=True)
class StackTensors:
    """A run's parameters lie end to end in one row; each parameter is a segment of it."""

    bounds: Tensor  # [segments + 1]
    active: Tensor  # [segments]: which parameters get a gradient
    lr: Tensor  # [runs, segments]
    wd: Tensor  # [runs, segments]
    counts: Tensor  # [runs, segments]: the updates before the first of these steps
    lr_factors: Tensor  # [steps, runs]
    clip: Tensor  # [runs]: infinity for none
    losses: Tensor  # [steps, runs]
    diverged: Tensor  # [runs]
    gradients: Tensor  # [runs, width], like the rest
    weights: Tensor
    first: Tensor
    second: Tensor


def stack_tensors(
    optimizers: Sequence[BuiltinOptimizer],
    clips: Sequence[float | None],
    lr_factors: np.ndarray,
    weights: Tensor,
) -> StackTensors:
    """`lr_factors` is [steps, runs], and `weights` holds the slots' parameters."""
    rows = [list(optimizer.slots.values()) for optimizer in optimizers]
    tensor = functools.partial(torch.tensor, device=weights.device)
    return StackTensors(
        bounds=tensor([0, *itertools.accumulate(slot.first.numel() for slot in rows[0])]),
        active=tensor([False] * len(rows[0])),
        lr=tensor([[slot.lr for slot in row] for row in rows], dtype=torch.float64),
        wd=tensor([[slot.wd for slot in row] for row in rows], dtype=torch.float64),
        counts=tensor([[slot.count for slot in row] for row in rows]),
        lr_factors=tensor(np.ascontiguousarray(lr_factors), dtype=torch.float64),
        clip=tensor([math.inf if clip is None else clip for clip in clips], dtype=weights.dtype),
        losses=weights.new_zeros(lr_factors.shape),
        diverged=tensor([False] * len(rows)),
        gradients=torch.zeros_like(weights),
        weights=weights,
        first=flatten([[slot.first for slot in row] for row in rows]),
        second=flatten([[slot.second for slot in row] for row in rows]),
    )


def flatten(rows: Sequence[Sequence[Tensor]]) -> Tensor:
    with torch.no_grad():
        return torch.cat([tensor.reshape(-1) for row in rows for tensor in row]).view(len(rows), -1)


def unflatten(flat: Tensor, rows: Sequence[Sequence[Tensor]]) -> None:
    targets = [tensor for row in rows for tensor in row]
    parts = flat.view(-1).split([tensor.numel() for tensor in targets])
    with torch.no_grad():
        torch._foreach_copy_(
            targets, [part.view(each.shape) for part, each in zip(parts, targets, strict=True)]
        )


def make_step(settings: BuiltinOptimizer, tensors: StackTensors) -> Callable[[int], None]:
    """A function of the step's index: the fused kernel where there is one for these tensors."""
    weights = tensors.weights
    if weights.dtype is not torch.float32 or not (weights.is_cpu or _native.HAS_CUDA):
        return functools.partial(reference_step, settings, tensors)
    fused = fused_step(settings, tensors)
    if weights.is_cpu:
        return fused.step

    def step(index: int) -> None:
        with torch.cuda.device(weights.device):
            fused.step(index, torch.cuda.current_stream().cuda_stream)

    return step


def fused_step(settings: BuiltinOptimizer, tensors: StackTensors) -> "_native.StackedStep":
    beta1 = settings.momentum if settings.rule == "sgd" else settings.betas[0]
    steps, runs = tensors.losses.shape
    return _native.StackedStep(
        settings.rule,
        beta1,
        settings.betas[1],
        settings.eps,
        runs,
        steps,
        tensors.bounds.tolist(),
        vars(tensors),
    )


def reference_step(settings: BuiltinOptimizer, t: StackTensors, index: int) -> None:
    def per_element(per_segment: Tensor) -> Tensor:
        return per_segment.repeat_interleave(t.bounds.diff(), dim=-1, output_size=t.weights.shape[1])

    t.diverged.logical_or_(~t.losses[index].isfinite())
    lr, wd = (per_element(each.to(t.weights.dtype)) for each in (t.lr * t.lr_factors[index, :, None], t.wd))
    scale = (t.clip / (t.gradients.norm(dim=1) + 1e-6)).clamp(max=1).where(t.clip.isfinite(), 1)
    gradients, weights, second = t.gradients * scale[:, None], t.weights, t.second
    if settings.rule == "adamw":
        weights = weights * (1 - lr * wd)
    else:
        gradients = gradients + wd * weights
    if settings.rule == "sgd":
        direction = first = settings.momentum * t.first + gradients
    else:
        counts = (t.counts + index + 1).double()
        corrections = [per_element((1 - beta**counts).to(weights.dtype)) for beta in settings.betas]
        first = t.first.lerp(gradients, 1 - settings.betas[0])
        second = t.second.lerp(gradients.square(), 1 - settings.betas[1])
        direction = first / corrections[0] / ((second / corrections[1]).sqrt() + settings.eps)
    moving = ~t.diverged[:, None] & per_element(t.active)
    for target, value in ((t.weights, weights - lr * direction), (t.first, first), (t.second, second)):
        target.copy_(value.where(moving, target))
