"""Whole steps of a stack. Within a window of steps, the host neither uploads nor waits."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from stagebench.training.engines.vmap.optimizer import FusedUpdate
from stagebench.training.engines.vmap.stack import Stack
from stagebench.training.engines.vmap.update import StackedUpdate, Tapes
from stagebench.training.engines.vmap.window import batch_size
from stagebench.training.run import RunState
from stagebench_kernels.stacked.graphs import Graphs


class Steps:
    """It holds no run's state, so a run can keep it without making a cycle."""

    def __init__(self, stack: Stack, states: Sequence[RunState], tapes: Tapes | None) -> None:
        self.stack, first = stack, states[0]
        self._updates: list[FusedUpdate | StackedUpdate] = []
        if first.builtin is not None:
            self._updates.append(FusedUpdate(stack, first.builtin, first.compiled.kind.reached))
        if tapes is not None:
            self._updates.append(StackedUpdate(stack, states, tapes))
        written = [tensor for part in (stack, *self._updates) for tensor in part.written]
        self._graphs = Graphs(first.device, written) if first.device.type == "cuda" else None

    def take(self, states: Sequence[RunState], lr_factors: np.ndarray) -> list[Any]:
        """Each run's losses, up to the first that is not finite. `lr_factors` is [runs, steps]."""
        self.stack.load()
        for update in self._updates:
            update.load(states, lr_factors)
        recorded, factors = states[0].update, lr_factors[0]
        choices = recorded.table(factors).choices.tolist() if recorded else [0] * len(factors)
        by_run = self._take_windows(states, choices).T
        return [row[: np.isfinite(row).cumprod().sum() + 1] for row in by_run]

    def store(self, states: Sequence[RunState], losses: list[Any], runs: slice) -> None:
        """Until now, the runs' own tensors are as they were before `take`."""
        for update in self._updates:
            update.store(states, losses, runs)

    def _take_windows(self, states: Sequence[RunState], choices: list[int]) -> np.ndarray:
        window, losses, diverged = self.stack.window, [], np.zeros(len(states), bool)
        spans = [range(len(choices))[at : at + window.length] for at in range(0, len(choices), window.length)]
        upcoming = (window.tables_for(states, steps) for steps in spans)
        tables = next(upcoming)
        for steps in spans:
            window.move_to(tables)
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
            tables = next(upcoming, tables)  # while the GPU works
            losses.append(window.losses[: len(steps)].numpy(force=True).copy())
            diverged |= ~np.isfinite(losses[-1]).all(axis=0)
            if diverged.all():
                break
        return np.concatenate(losses)

    def _step(self, size: int, choice: int) -> None:
        window, evaluate = self.stack.window, functools.partial(self.stack.evaluate, size)
        losses, gradients = evaluate(0)
        losses = losses.detach().to(window.losses.dtype)
        window.losses.index_copy_(0, window.cursor, losses[None])
        for update in self._updates:
            update.apply(choice, (losses, gradients), evaluate)
        window.cursor.add_(1)
