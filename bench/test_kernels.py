"""Each kernel alone against the peak: training steps and their operators, attention, the permutation test.

A sample lasts milliseconds, so even a busy machine leaves some undisturbed. That makes these the steadiest
ratios, and the ones that can name an operator.
"""

import math
import statistics
import timeit
from collections import defaultdict
from functools import partial

from bench.models import GAIN_SPARSE, MODERN, OTHERS, REFERENCE
from bench.test_attention import SHAPES, passes_of, problem_of
from bench.test_permutation import DRAWS, differences
from stagebench import permutation_test
from stagebench.profiling.forms import OURS
from stagebench.profiling.peak import fma_peak
from stagebench.training.engines.native.execution import profile
from stagebench.training.interface import rehearse
from stagebench.training.recipe import Job, Recipe
from stagebench_kernels.resources import usable_cores

ROUNDS = 60
FLOPS_PER_SAMPLE = 1e9


def admitted_run(workload):
    lanes = []
    recipe = Recipe(workload.make_model, workload.data(), workload.loss, 1, workload.batch_size)
    rehearse(recipe, Job({}, 0), engine="native", watch=lambda lane, steps: lanes.append(lane))
    return lanes[0].state


def test_steps_and_operators(race):
    """On one core, without set-up, and with a stopwatch after each operator."""
    workloads = REFERENCE | MODERN | OTHERS
    for subject, (dense, sparse) in GAIN_SPARSE.items():
        workloads |= {f"{subject}, dense arm": dense, f"{subject}, sparse arm": sparse}
    runs = {name: admitted_run(workload) for name, workload in workloads.items()}
    peaks, samples = [], defaultdict(list)

    def one_round():
        peaks.append(fma_peak(1, attempts=2))
        for name, run in runs.items():
            steps = max(round(FLOPS_PER_SAMPLE / workloads[name].flops), 2) if race.timed else 1
            samples[name].append({each.name: each.seconds for each in profile(run, steps)})

    race.repeat(one_round, ROUNDS)
    best, speeds = {}, defaultdict(list)
    for name, rounds in samples.items():
        at_peak = workloads[name].flops / max(peaks)
        best[name] = min(sum(each.values()) for each in rounds)
        race.record(f"{name}: the step's share of peak", at_peak / best[name])
        for operator in rounds[0]:
            speeds[operator].append(at_peak / min(each[operator] for each in rounds))
    for operator, each in speeds.items():
        race.record(f"operator {operator}: a step at peak, over its time", statistics.median(each))
    for subject in GAIN_SPARSE:
        saved = 1 - best[f"{subject}, sparse arm"] / best[f"{subject}, dense arm"]
        race.note(f"{subject}: saved in the step alone", saved)


def best_against_peak(race, calls, threads):
    """For each call, the floating-point operations that the machine could do in its shortest time."""
    peaks, samples = [], defaultdict(list)

    def one_round():
        for name, call in calls.items():
            samples[name] += timeit.repeat(call, number=1, repeat=10 if race.timed else 1)
        peaks.append(fma_peak(threads, attempts=2))

    race.repeat(one_round, ROUNDS)
    return {name: min(seconds) * max(peaks) for name, seconds in samples.items()}


def test_sparse_attention(race):
    problems = {length: problem_of(race, length) for length in SHAPES}
    passes = {length: passes_of(problem, [OURS])[OURS] for length, problem in problems.items()}
    for length, possible in best_against_peak(race, passes, usable_cores()).items():
        products = problems[length].pattern.pair_count * math.prod(SHAPES[length])
        race.record(f"sparse_attention at length {length}: share of peak", 3 * 4 * products / possible)


def test_permutation_test(race):
    """Against a test that adds up every flip in full, at peak."""
    cases = {"exact": (16, 2**16), "monte-carlo": (64, DRAWS)}
    calls = {
        method: partial(permutation_test, differences(pairs), method=method, resamples=DRAWS)
        for method, (pairs, _) in cases.items()
    }
    for method, possible in best_against_peak(race, calls, 1).items():
        race.record(
            f"permutation_test, {method}: plain sums at peak, over its time",
            math.prod(cases[method]) / possible,
        )
