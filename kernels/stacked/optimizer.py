"""One step of Adam, AdamW or SGD for a stack's runs, each with its own rates, clip and divergence flag."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from .. import _native
from ..errors import Unsupported
from .fallback import require_close, works


class Settings(Protocol):
    rule: str  # "adam", "adamw" or "sgd"
    betas: tuple[float, float]
    eps: float
    momentum: float


@dataclass(frozen=True)
class StackTensors:
    """A run's parameters lie end to end in one row; each parameter is a segment of it."""

    cursor: Tensor  # [1]: which of the steps is next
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


def step_for(settings: Settings, tensors: StackTensors) -> Callable[[], None]:
    """The kernel where it can be trusted, and else its reference."""
    weights = tensors.weights
    has_kernel = weights.dtype is torch.float32 and (weights.is_cpu or _works_on(weights.device, settings))
    return (
        fused_step(settings, tensors) if has_kernel else functools.partial(reference_step, settings, tensors)
    )


def fused_step(settings: Settings, tensors: StackTensors, lanes: int = 1) -> Callable[[], None]:
    beta1 = settings.momentum if settings.rule == "sgd" else settings.betas[0]
    (steps, runs), bounds = tensors.losses.shape, tensors.bounds.tolist()
    kernel = _native.StackedStep(
        settings.rule, beta1, settings.betas[1], settings.eps, runs, steps, bounds, vars(tensors)
    )

    def on_gpu() -> None:
        with torch.cuda.device(tensors.weights.device):
            kernel.step(torch.cuda.current_stream().cuda_stream)

    return functools.partial(kernel.step, lanes=lanes) if tensors.weights.is_cpu else on_gpu


def sample_tensors(device: torch.device | str) -> StackTensors:
    """Five runs. Run 1 diverges at step 2, run 2 is clipped, and the third segment has no gradient."""
    rng, runs, steps, width = np.random.default_rng(0), 5, 4, 19004
    gradients, weights, first, second = rng.standard_normal((4, runs, width), np.float32)
    gradients[:, 260:300] = 0
    losses = np.ones((steps, runs), np.float32)
    losses[2, 1] = math.nan
    arrays: dict[str, Any] = {
        "cursor": [0],
        "bounds": [0, 4, 260, 300, width],
        "active": [True, True, False, True],
        "lr": rng.random((runs, 4)) / 10,
        "wd": rng.random((runs, 4)),
        "counts": rng.integers(50, size=(runs, 4)),
        "lr_factors": rng.random((steps, runs)),
        "clip": np.array([math.inf, math.inf, 3, 1e6, math.inf], np.float32),
        "losses": losses,
        "diverged": [False] * runs,
        "gradients": gradients,
        "weights": weights,
        "first": first,
        "second": second**2 + 0.1,
    }
    return StackTensors(**{name: torch.tensor(array, device=device) for name, array in arrays.items()})


def _works_on(device: torch.device, settings: Settings) -> bool:
    """It also fails where the driver is older than the nvcc that built the kernel."""

    def compare() -> None:
        if not _native.HAS_CUDA:
            raise Unsupported("this installation was built without it")
        found, expected = sample_tensors(device), sample_tensors("cpu")
        for tensors in (found, expected):
            tensors.cursor.fill_(2)
        fused_step(settings, found)()
        reference_step(settings, expected)
        require_close(vars(found).values(), vars(expected).values())

    return works("the optimiser's CUDA kernel", (settings.rule, device), compare)


def reference_step(settings: Settings, t: StackTensors) -> None:
    def per_element(per_segment: Tensor) -> Tensor:
        return per_segment.repeat_interleave(t.bounds.diff(), dim=-1, output_size=t.weights.shape[1])

    losses, factors = (table.index_select(0, t.cursor)[0] for table in (t.losses, t.lr_factors))
    t.diverged.logical_or_(~losses.isfinite())
    lr, wd = (per_element(each.to(t.weights.dtype)) for each in (t.lr * factors[:, None], t.wd))
    scale = (t.clip / (t.gradients.norm(dim=1) + 1e-6)).clamp(max=1).where(t.clip.isfinite(), 1)
    gradients, weights, second = t.gradients * scale[:, None], t.weights, t.second
    if settings.rule == "adamw":
        weights = weights * (1 - lr * wd)
    else:
        gradients = gradients + wd * weights
    if settings.rule == "sgd":
        direction = first = settings.momentum * t.first + gradients
    else:
        counts = (t.counts + t.cursor + 1).double()
        corrections = [per_element((1 - beta**counts).to(weights.dtype)) for beta in settings.betas]
        first = t.first.lerp(gradients, 1 - settings.betas[0])
        second = t.second.lerp(gradients.square(), 1 - settings.betas[1])
        direction = first / corrections[0] / ((second / corrections[1]).sqrt() + settings.eps)
    moving = ~t.diverged[:, None] & per_element(t.active)
    for target, value in ((t.weights, weights - lr * direction), (t.first, first), (t.second, second)):
        target.copy_(value.where(moving, target))
