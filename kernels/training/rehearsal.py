"""Estimates a run's time from a few steps of each of its stages."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from .jobs import Group, Machine, run_groups
from .trainer import Lane, Trainer


@dataclass(frozen=True)
class Rehearsal:
    engine: str
    seconds: float  # projected for one run on its own
    parallel: int  # how many such runs go at once


def rehearse(group: Group, machine: Machine, watch: Callable[[Lane, int], None] | None = None) -> Rehearsal:
    """Goes through every stage of the group's one run with a few timed steps, and skips the other steps.

    `watch` sees each stretch of steps: the admitted lane, and the number of steps, skipped ones included.
    """
    trainers: list[_Rehearser] = []

    def make_trainer(*arguments: Any) -> Trainer:
        trainers.append(_Rehearser(*arguments))
        trainers[-1].watch = watch
        return trainers[-1]

    [(_, run)] = run_groups([group], machine, make_trainer=make_trainer)
    trainer = trainers[-1]
    return Rehearsal(run.engine, trainer.seconds, trainer.threads if trainer.parallel else 1)


class _Rehearser(Trainer):
    seconds = 0.0
    parallel = True
    watch: Callable[[Lane, int], None] | None = None
    _TIMED_STEPS = 4

    def admit(self, lane: Lane) -> None:
        super().admit(lane)
        self._step_seconds: float | None = None

    def advance(self, lane: Lane, factors: np.ndarray) -> None:
        state, end = lane.state, lane.state.step + len(factors)
        step_seconds = self._step_seconds
        if step_seconds is None:
            super().advance(lane, factors[:1])  # pays for imports and first touches
            start, timed = time.perf_counter(), factors[1 : 1 + self._TIMED_STEPS]
            super().advance(lane, timed)
            step_seconds = (time.perf_counter() - start) / max(len(timed), 1)
            if len(timed) and step_seconds < 1e-3:  # so short that the call's own cost would count
                start, more = time.perf_counter(), factors[1 + len(timed) : 64]
                super().advance(lane, more)
                step_seconds = (time.perf_counter() - start) / len(more) if len(more) else step_seconds
            self._step_seconds = step_seconds if len(timed) else None
        self.seconds += step_seconds * len(factors)
        self.parallel &= self.uses_pool(lane)
        if not state.diverged:
            if self.watch is not None:
                self.watch(lane, len(factors))
            state.losses += state.losses[-1:] * (end - state.step)
            state.step = end
