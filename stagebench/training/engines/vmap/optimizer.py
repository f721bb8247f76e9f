"""Moves the state of the runs' built-in optimisers into a stack's, and back."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from stagebench.training.engines.vmap.stack import Evaluation, Stack, gather, scatter, trained_parameters
from stagebench.training.engines.vmap.window import upload
from stagebench.training.run import BuiltinOptimizer, RunState
from stagebench_kernels.stacked.optimizer import StackTensors, step_for


class FusedUpdate:
    """A built-in optimiser on a stack's weights, [runs, width]. It takes the step at the window's cursor."""

    def __init__(self, stack: Stack, settings: BuiltinOptimizer, active: Sequence[bool]) -> None:
        weights, window = stack.weights, stack.window
        self._active, by_segment = active, (len(weights), len(stack.trained))
        t = self._tensors = StackTensors(
            cursor=window.cursor,
            bounds=torch.tensor(stack.bounds, device=weights.device),
            active=torch.tensor(active, device=weights.device),
            lr=weights.new_zeros(by_segment, dtype=torch.float64),
            wd=weights.new_zeros(by_segment, dtype=torch.float64),
            counts=weights.new_zeros(by_segment, dtype=torch.int64),
            lr_factors=torch.zeros_like(window.losses, dtype=torch.float64),
            clip=weights.new_zeros(len(weights)),
            losses=window.losses,
            diverged=weights.new_zeros(len(weights), dtype=torch.bool),
            gradients=stack.gradients,
            weights=weights,
            first=torch.zeros_like(weights),
            second=torch.zeros_like(weights),
        )
        self.written = [t.diverged, t.first, t.second]
        self._gradients = stack.gradient_views.values()
        self._moments = [*stack.views_of(t.first).values(), *stack.views_of(t.second).values()]
        self._step = step_for(settings, t)

    def load(self, states: Sequence[Any], lr_factors: np.ndarray) -> None:
        t = self._tensors
        self._lr_factors = np.stack(list(map(RunState.fused_factors, states, lr_factors)), 1)
        rows = self._slots = [
            list(map(state.slots.__getitem__, trained_parameters(state))) for state in states
        ]
        self._counts = np.array([[slot.count for slot in row] for row in rows])
        upload(t.lr, [[slot.lr for slot in row] for row in rows])
        upload(t.wd, [[slot.wd for slot in row] for row in rows])
        upload(t.clip, [math.inf if state.clip is None else state.clip for state in states])
        t.diverged.zero_()
        self._own_moments = [[slot.first for slot in row] + [slot.second for slot in row] for row in rows]
        gather(self._moments, self._own_moments)

    def move_to(self, steps: range) -> None:
        upload(self._tensors.lr_factors, self._lr_factors[steps])
        upload(self._tensors.counts, self._counts + steps.start)

    def apply(self, choice: int, first: Evaluation, evaluate: Callable[[int], Evaluation]) -> None:
        for target, gradient in zip(self._gradients, first[1], strict=True):
            if gradient is not None and gradient is not target:
                target.copy_(gradient)
        self._step()

    def store(self, states: Sequence[Any], losses: list[np.ndarray], runs: slice) -> None:
        scatter(self._moments, self._own_moments, runs)
        for slots, own in zip(self._slots[runs], losses[runs], strict=True):
            updates = int(np.isfinite(own).sum())
            for slot in itertools.compress(slots, self._active):
                slot.count += updates
