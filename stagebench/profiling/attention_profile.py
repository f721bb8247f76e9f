"""Measures each form of attention on some patterns, and finds the density from which dense attention wins."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace

from stagebench.profiling.forms import DENSE, FORMS, GATHER, MASKED, OURS, SPARSE_KERNEL, Form, Problem, Setup
from stagebench.profiling.measuring import PassTiming, peak_bytes, time_forms
from stagebench.profiling.patterns import random_pattern
from stagebench.training.process import resolve_device, torch_threads
from stagebench_kernels import resources
from stagebench_kernels.attention import Pattern
from stagebench_kernels.errors import InputError

TURNS, TURN_SECONDS = 5, 0.02
# A form that would take more than a few seconds a pass, or this much memory, is left out.
MOST_FLOPS = {"cpu": 3e11, "cuda": 1e14}
MOST_BYTES = 2**30
_CROSSOVER_STEPS = 4


@dataclass(frozen=True)
class Measured(PassTiming):
    flops_per_s: float
    peak_bytes: int


@dataclass(frozen=True)
class FormProfile:
    form: str
    flops: int
    flops_saved: float  # the share of dense attention's
    measured: Measured | None  # None if it was left out


@dataclass(frozen=True)
class PatternProfile:
    queries: int
    keys: int
    pairs: int
    density: float
    handed_over: bool
    forms: list[FormProfile]


@dataclass(frozen=True)
class Crossover:
    """From `density` on, masked SDPA is faster than the form. 1 is never, and None is not measured."""

    queries: int
    keys: int
    form: str
    density: float | None


@dataclass(frozen=True)
class AttentionProfile:
    setup: Setup
    threads: int
    patterns: list[PatternProfile]
    crossovers: list[Crossover]


def profile_attention(patterns: Sequence[Pattern], setup: Setup, threads: int | None) -> AttentionProfile:
    resolve_device(setup.device)
    problems = [Problem(pattern, setup) for pattern in patterns]
    for problem in problems:
        _check_size(problem)
    threads = threads or resources.usable_cores()
    by_shape = {problem.pattern.shape: problem for problem in problems}
    with torch_threads(threads):
        profiles = [_profile(problem) for problem in problems]
        crossovers = [
            Crossover(*shape, name, _crossover(form, problem))
            for shape, problem in by_shape.items()
            for name, form in ((GATHER, FORMS[GATHER]), (OURS, SPARSE_KERNEL))
        ]
    return AttentionProfile(setup, threads, profiles, crossovers)


def _check_size(problem: Problem) -> None:
    length = max(problem.pattern.shape)
    needed = 12 * 4 * length * problem.setup.columns  # four operands, four results, and room for copies
    if needed > resources.available_memory():
        raise InputError(
            f"at length {length} the operands need about {needed / 2**30:.0f} GiB, which this "
            "machine does not have free: lower --batch, --heads or --head-size"
        )


def _affordable(form: Form, problem: Problem) -> bool:
    room = min(MOST_BYTES, resources.available_memory() // 2)
    fits = form.pairs(problem) * form.bytes_per_pair(problem) <= room
    return fits and form.flops(problem) <= MOST_FLOPS[problem.setup.device]


def _profile(problem: Problem) -> PatternProfile:
    pattern = problem.pattern
    print(f"timing {pattern}", file=sys.stderr)
    forms = {name: form for name, form in FORMS.items() if _affordable(form, problem)}
    memory = {name: peak_bytes(form, problem) for name, form in forms.items()}
    timings = time_forms(forms, problem, TURNS, TURN_SECONDS)
    profiles = []
    for name, form in FORMS.items():
        flops, measured = form.flops(problem), None
        if timing := timings.get(name):
            measured = Measured(timing.forward, timing.backward, flops / timing.seconds, memory[name])
        profiles.append(FormProfile(name, flops, 1 - flops / FORMS[DENSE].flops(problem), measured))
    return PatternProfile(*pattern.shape, pattern.pair_count, pattern.density, problem.handed_over, profiles)


def _crossover(form: Form, problem: Problem) -> float | None:
    """On random patterns of the problem's shape.

    The form's time is nearly proportional to the keys of a query, and dense attention's does not depend on
    them. So scaling the keys by the ratio of the two times soon arrives where they are equal.
    """
    shape = problem.pattern.shape
    if not _affordable(FORMS[MASKED], problem):
        return None
    keys_per_query, density = math.ceil(shape[1] / 50), None
    for _ in range(_CROSSOVER_STEPS):
        trial = replace(problem, pattern=random_pattern(shape, keys_per_query))
        if not _affordable(form, trial):
            return None
        times = time_forms({"form": form, MASKED: FORMS[MASKED]}, trial, 2, TURN_SECONDS)
        density = min(trial.pattern.density * times[MASKED].seconds / times["form"].seconds, 1.0)
        tried, keys_per_query = keys_per_query, max(round(density * shape[1]), 1)
        if abs(keys_per_query - tried) <= 0.05 * tried:
            break
    return density
