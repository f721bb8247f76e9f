"""The eager engine: the backward pass that a user would write, and so the reference for the other two."""

import math
import warnings
from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor

from stagebench.training.checks.explosions import exploded
from stagebench.training.checks.inspection import StepProfile, inspect_forward
from stagebench.training.checks.mistakes import reported
from stagebench.training.engines.protocol import Mode
from stagebench.training.run import RunState
from stagebench_kernels.precision import rounding


def backward(
    state: RunState,
    draw: int,
    mode: Mode = nullcontext,
    inspected: Callable[[StepProfile], None] | None = None,
) -> Tensor:
    """As `Engine.backward`. With `inspected`, the forward pass is watched for mistakes and for its cost."""

    def differentiate() -> tuple[Tensor, StepProfile | None]:
        batch = state.batch()
        with mode():
            loss, profile = inspect_forward(state, batch) if inspected else (state.compute_loss(batch), None)
        # `create_graph` warns of gradients that outlive their step, and these do not.
        quiet = warnings.catch_warnings(action="ignore") if state.needs_graph else nullcontext()
        with quiet, rounding(state.loss.precision):  # checkpointing repeats parts of the forward pass
            loss.backward(create_graph=state.needs_graph)
        return loss.detach(), profile

    # Under an autocast around many steps, the cache would keep the first step's weights.
    torch.clear_autocast_cache()
    with reported(state.loss.function):
        try:
            loss, profile = differentiate()
        except Exception:
            if (state.step or draw) and exploded(state.model, differentiate):
                return torch.tensor(math.nan)
            raise
    if inspected and profile:
        inspected(profile)
    return loss
