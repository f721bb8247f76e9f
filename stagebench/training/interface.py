"""All that the runner takes from this package. tests/test_imports.py keeps it to this module."""

# ruff: noqa: F401

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from stagebench.training.api import run_jobs, shared_state
from stagebench.training.checks.broadcasts import MetricWatcher
from stagebench.training.checks.explosions import exploded
from stagebench.training.checks.mistakes import describe_error
from stagebench.training.executor import Indivisible, Share
from stagebench.training.guard.objects import class_dict, namespace
from stagebench.training.guard.reach import nested_code
from stagebench.training.guard.snapshot import Snapshot
from stagebench.training.handle import Handle, Run
from stagebench.training.process import Streams, borrowed, resolve_device, seed_all, torch_threads
from stagebench.training.recipe import (
    Job,
    Recipe,
    call_with,
    expand_grid,
    keyword_names,
    parameters_of,
)
from stagebench.training.run import derive_key
from stagebench.training.select_engine import Findings
from stagebench.training.trainer import Lane, Pace

_TIMED_STEPS = 4
_TIMED_SHORT_STEPS = 59


@contextmanager
def seeded(seed: int, purpose: str, device: str = "cpu", observing: bool = False) -> Iterator[None]:
    """Seeds the global generators of PyTorch, NumPy and Python for the block, and restores them after it.

    Each purpose has its own stream, so that the order of calls changes no result. The block has gradients
    enabled and one thread, since PyTorch's rounding varies with their number. While `observing`, the
    generators are nobody's, and need not be restored.
    """
    streams = Streams(resolve_device(device))
    with torch_threads(1) if observing else borrowed(streams, threads=1):
        seed_all(derive_key(seed, purpose), streams.device)
        yield


@dataclass(frozen=True)
class Rehearsal:
    engine: str
    seconds: float  # projected for one run on its own
    parallel: int  # how many such runs go at once


def rehearse(
    recipe: Recipe, job: Job, *, watch: Callable[[Lane, int], None] | None = None, **options: Any
) -> Rehearsal:
    """Goes through a run's every stage with a few timed steps of each, and skips the other steps.

    `watch` sees each stretch of steps: the lane, and the number of steps, skipped ones included.

    The options are those of `run_jobs`.
    """
    stretches: list[tuple[float, int]] = []  # the seconds of each, and the runs that could take it at once

    class Rehearsed(Lane):
        def begin_stage(self) -> None:
            super().begin_stage()
            self._step_seconds = 0.0

        def advance(self, factors: np.ndarray) -> None:
            state, first = self.state, self.state.step

            def take(steps: int) -> float:
                """The seconds for each, or 0 if none is left."""
                start, some = time.perf_counter(), factors[state.step - first :][:steps]
                Lane.advance(self, some)
                return len(some) and (time.perf_counter() - start) / len(some)

            while self.pace is Pace.SETTLING and not state.diverged and take(1):
                pass
            if not self._step_seconds:
                # The first step pays for imports and first touches, and the next for recording an update.
                take(2 if state.has_own_update and self.engine != "eager" else 1)
                seconds = take(_TIMED_STEPS)
                if seconds < 1e-3:  # so short that the call's own cost would count
                    seconds = take(_TIMED_SHORT_STEPS) or seconds
                self._step_seconds = seconds
            parallel = self._executor.threads if self.uses_pool else 1
            stretches.append((self._step_seconds * len(factors), parallel))
            if not state.diverged:
                if watch is not None:
                    watch(self, len(factors))
                state.losses += state.losses[-1:] * (first + len(factors) - state.step)
                state.step = first + len(factors)
                if self.selection.fast:
                    self.selection.fast.audit.forget_checkpoint()

    [(_, run)] = run_jobs(recipe, [job], rehearsed=Rehearsed, **options)
    parallel = min((runs for _, runs in stretches), default=1)
    return Rehearsal(run.engine, sum(seconds for seconds, _ in stretches), parallel)
