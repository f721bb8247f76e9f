"""Goes through a run's every stage with a few timed steps of each, and skips the other steps."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from stagebench.training.jobs import run_jobs
from stagebench.training.recipe import Job, Recipe
from stagebench.training.trainer import Lane

_TIMED_STEPS = 4
_TIMED_SHORT_STEPS = 59


@dataclass(frozen=True)
class Rehearsal:
    engine: str
    seconds: float  # projected for one run on its own
    parallel: int  # how many such runs go at once


def rehearse(
    recipe: Recipe, job: Job, *, watch: Callable[[Lane, int], None] | None = None, **options: Any
) -> Rehearsal:
    """`watch` sees each stretch of steps: the admitted lane, and the number of steps, skipped ones included.

    The options are those of `run_jobs`.
    """
    stretches: list[tuple[float, int]] = []  # the seconds of each, and the runs that could take it at once

    class Rehearsed(Lane):
        def admit(self) -> None:
            super().admit()
            self._step_seconds = 0.0

        def advance(self, factors: np.ndarray) -> None:
            state, first = self.state, self.state.step

            def take(steps: int) -> float:
                """The seconds for each, or 0 if none is left."""
                start, some = time.perf_counter(), factors[state.step - first :][:steps]
                Lane.advance(self, some)
                return len(some) and (time.perf_counter() - start) / len(some)

            while self.admitted.until is not None and not state.diverged and take(1):
                pass
            if not self._step_seconds:
                # The first step pays for imports and first touches, and the next for recording an update.
                take(2 if state.has_own_update and self.engine != "eager" else 1)
                seconds = take(_TIMED_STEPS)
                if seconds < 1e-3:  # so short that the call's own cost would count
                    seconds = take(_TIMED_SHORT_STEPS) or seconds
                self._step_seconds = seconds
            parallel = self._scheduler.threads if self.uses_pool else 1
            stretches.append((self._step_seconds * len(factors), parallel))
            if not state.diverged:
                if watch is not None:
                    watch(self, len(factors))
                state.losses += state.losses[-1:] * (first + len(factors) - state.step)
                state.step, self._checkpoint = first + len(factors), None

    [(_, run)] = run_jobs(recipe, [job], rehearsed=Rehearsed, **options)
    parallel = min((runs for _, runs in stretches), default=1)
    return Rehearsal(run.engine, sum(seconds for seconds, _ in stretches), parallel)
