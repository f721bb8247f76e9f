"""The time and the memory of one forward and backward pass."""

import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stagebench.profiling.forms import Attend, Form, Problem
from stagebench_kernels.attention import recycling

Pass = Callable[[], tuple[float, float]]  # runs once, and returns the forward and the backward seconds


@dataclass(frozen=True)
class Timing:
    """Seconds: the median, and the distance between the quartiles."""

    median: float
    spread: float


@dataclass(frozen=True)
class PassTiming:
    forward: Timing
    backward: Timing

    @property
    def seconds(self) -> float:
        return self.forward.median + self.backward.median


def prepare_pass(attend: Attend, operands: tuple[Tensor, ...]) -> Pass:
    q, k, v, grad_out = operands
    clock = _gpu_clock if q.is_cuda else time.perf_counter

    def timed_pass() -> tuple[float, float]:
        start = clock()
        out = attend(q, k, v)
        middle = clock()
        torch.autograd.grad(out, (q, k, v), grad_out)
        del out  # freeing it is part of the work
        return middle - start, clock() - middle

    return timed_pass


def time_passes(passes: Mapping[str, Pass], turns: int, turn_seconds: float) -> dict[str, PassTiming]:
    """They take turns, so that noise falls on all alike.

    A turn is a loop, as in training. The median leaves out its first passes, which find the caches and the
    heap as the last rival left them.
    """
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in passes}
    for timed_pass in passes.values():
        timed_pass()
    for _ in range(turns):
        for name, timed_pass in passes.items():
            end = time.perf_counter() + turn_seconds
            samples[name].append(timed_pass())
            while time.perf_counter() < end:
                samples[name].append(timed_pass())
    return {name: PassTiming(*map(_timing, np.transpose(each))) for name, each in samples.items()}


def time_forms(
    forms: Mapping[str, Form], problem: Problem, turns: int, turn_seconds: float
) -> dict[str, PassTiming]:
    operands = problem.operands()
    passes = {name: prepare_pass(form.build(problem), operands) for name, form in forms.items()}
    return time_passes(passes, turns, turn_seconds)


def peak_bytes(form: Form, problem: Problem) -> int:
    """The most that PyTorch holds at once beyond the operands: masks or lists, results and all in between."""
    operands = problem.operands()
    recycling.release()
    trace = _gpu_peak if problem.setup.device == "cuda" else _cpu_peak
    return trace(lambda: prepare_pass(form.build(problem), operands)())


def traced(work: Callable[[], object], **options: Any) -> Any:
    """PyTorch's own profile of the work."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it prints every start and stop
    with torch.autograd.profiler.profile(**options) as trace:
        work()
    return trace


def _gpu_clock() -> float:
    torch.cuda.synchronize()
    return time.perf_counter()


def _timing(seconds: np.ndarray) -> Timing:
    lower, median, upper = np.quantile(seconds, [0.25, 0.5, 0.75]).tolist()
    return Timing(median, upper - lower)


def _cpu_peak(work: Callable[[], object]) -> int:
    events = traced(work, profile_memory=True).kineto_results.events()
    changes = sorted((event.start_ns(), event.nbytes()) for event in events if event.name() == "[memory]")
    return max(accumulate((change for _, change in changes), initial=0))


def _gpu_peak(work: Callable[[], object]) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - before
