"""The eager engine: the loop that a user would write, and so the reference for the other two."""

import math
import warnings
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from stagebench.training.engines.protocol import Examined, Mode
from stagebench.training.explosions import exploded
from stagebench.training.inspection import StepProfile, inspect_forward
from stagebench.training.mistakes import reported
from stagebench.training.plain_step import PlainStep
from stagebench.training.state import RunState
from stagebench.training.updates.tape import Tape
from stagebench_kernels.errors import Unsupported
from stagebench_kernels.precision import rounding


class Eager:
    name = "eager"

    def __init__(
        self, mode: Mode = nullcontext, inspected: Callable[[StepProfile], None] | None = None
    ) -> None:
        """With `inspected`, the forward pass is watched for mistakes and for its cost."""
        self._inspected = inspected
        self._mode = mode

    def admit(self, state: RunState, step: Examined) -> Hashable:
        return None

    def differentiated(self, state: RunState) -> list[Tensor]:
        raise Unsupported("eager runs the update itself")

    def admit_tape(self, state: RunState, tape: Tape) -> None:
        raise Unsupported("eager runs the update itself")

    def train(self, state: RunState, lr_factors: np.ndarray) -> np.ndarray:
        moving, losses = replace(state), []
        with PlainStep(moving, lambda draw: self.backward(moving, draw)) as step:
            for factor in lr_factors.tolist():
                losses.append(step(factor))
                moving.step += 1
                if not math.isfinite(losses[-1]):
                    break
        return np.array(losses)

    def backward(self, state: RunState, draw: int) -> Tensor:
        # Under an autocast around many steps, the cache would keep the first step's weights.
        torch.clear_autocast_cache()
        with reported(state.loss.function):
            try:
                loss, profile = self._differentiate(state)
            except Exception:
                if (state.step or draw) and exploded(state.model, lambda: self._differentiate(state)):
                    return torch.tensor(math.nan)
                raise
        if self._inspected is not None and profile is not None:
            self._inspected(profile)
        return loss

    def bf16_obstacle(self, state: RunState) -> str:
        return "eager computes in fp32"

    def steadied(self, state: RunState) -> AbstractContextManager[Mode]:
        return nullcontext(self._mode)

    def _differentiate(self, state: RunState) -> tuple[Tensor, StepProfile | None]:
        batch = state.batch()
        with self._mode():
            loss, profile = (
                inspect_forward(state, batch) if self._inspected else (state.compute_loss(batch), None)
            )
        with rounding(state.loss.precision):  # checkpointing repeats parts of the forward pass
            if state.needs is not None and state.needs.graph:
                # Its warning is about gradients that outlive their step, and these do not.
                with warnings.catch_warnings(action="ignore"):
                    loss.backward(create_graph=True)
            else:
                loss.backward()
        return loss.detach(), profile
