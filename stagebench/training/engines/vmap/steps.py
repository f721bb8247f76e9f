"""Whole steps of a stack. Within a window of steps, the host neither uploads nor waits."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from stagebench.training.engines.vmap.graphs import Graphs
from stagebench.training.engines.vmap.optimizer import FusedUpdate
from stagebench.training.engines.vmap.stack import Stack
from stagebench.training.engines.vmap.update import StackedUpdate
from stagebench.training.engines.vmap.window import batch_size
from stagebench.training.state import BuiltinOptimizer, RunState


class Steps:
    """It holds no run's state, so a run can keep it without making a cycle."""

    def __init__(
        self,
        stack: Stack,
        states: Sequence[RunState],
        reached: Sequence[bool],
        choices: set[int],
        columns: int,
    ) -> None:
        self.stack, first = stack, states[0]
        self._fused = self._recorded = self._graphs = None
        if isinstance(first.optimizer, BuiltinOptimizer):
            self._fused = FusedUpdate(first.optimizer, stack.weights, reached, stack.window)
        if first.update is not None:
            self._recorded = StackedUpdate(stack, states, choices, columns)
        self._updates = [each for each in (self._fused, self._recorded) if each is not None]
        if first.device.type == "cuda":
            written = [tensor for part in (stack, *self._updates) for tensor in part.written]
            self._graphs = Graphs(first.device, written)

    def take(
        self, states: Sequence[RunState], lr_factors: np.ndarray, choices: list[int], numbers: np.ndarray
    ) -> list[Any]:
        """Each run's losses, up to the first that is not finite. `lr_factors` is [steps, runs]."""
        self.stack.load()
        if self._fused:
            self._fused.load(states, lr_factors)
        if self._recorded:
            self._recorded.load(states, numbers)
        by_run = self._take_windows(states, choices).T
        finite = np.isfinite(by_run).cumprod(axis=1).sum(axis=1).tolist()
        answers = [row[: updates + 1] for row, updates in zip(by_run, finite, strict=True)]
        if self._recorded:
            self._recorded.store(states)
            for state, factors, answer in zip(states, lr_factors.T, answers, strict=True):
                state.update.advance(factors, answer)
        if self._fused:
            self._fused.store(finite)
        self.stack.store_weights()
        return answers

    def _take_windows(self, states: Sequence[RunState], choices: list[int]) -> np.ndarray:
        window, losses, diverged = self.stack.window, [], np.zeros(len(states), bool)
        for start in range(0, len(choices), window.length):
            steps = range(len(choices))[start : start + window.length]
            window.move_to(states, steps)
            for update in self._updates:
                update.move_to(steps)
            for index in steps:
                kind = batch_size(states[0], index), choices[index]
                if self._graphs is None:
                    self._step(*kind)
                    continue
                self._graphs.take(kind, functools.partial(self._step, *kind))
                if self.stack.draws.generators:
                    self._graphs.abandon("the step has a draw that needs each run's generator")
            losses.append(window.losses[: len(steps)].numpy(force=True).copy())
            diverged |= ~np.isfinite(losses[-1]).all(axis=0)
            if diverged.all():
                break
        return np.concatenate(losses)

    def _step(self, size: int, choice: int) -> None:
        window, evaluate = self.stack.window, functools.partial(self.stack.losses_and_gradients, size)
        losses, gradients = evaluate(0)
        losses = losses.to(window.losses.dtype)
        window.losses.index_copy_(0, window.cursor, losses[None])
        if self._fused:
            self._fused.apply(gradients)
        if self._recorded:
            self._recorded.apply(choice, (losses, gradients), evaluate)
        window.cursor.add_(1)
