"""Training throughput as a share of the machine's peak."""

import functools
import time
from collections.abc import Callable, Mapping

from bench.models import Workload
from bench.peers.loops import native, whole_epochs
from bench.race import Race
from stagebench.profiling.peak import fma_peak
from stagebench_kernels import _native
from stagebench_kernels.resources import usable_cores

RUNS = 24
SECONDS = 2.0


def run_count(race: Race) -> int:
    return RUNS if race.timed else 2


def steps_to_last(race: Race, workload: Workload, seconds: float = SECONDS) -> int:
    """Enough for the native engine to take that long on RUNS runs."""
    if not race.timed:
        return 1
    return whole_epochs(seconds / _seconds_a_step(workload, _native.active_isa()))


@functools.cache
def _seconds_a_step(workload: Workload, isa: str) -> float:
    """Of all RUNS runs, without set-up. One run on each core shows it."""
    runs = min(usable_cores(), RUNS)

    def elapsed(steps: int) -> float:
        job, start = native(workload, range(runs), steps), time.perf_counter()
        job()
        return time.perf_counter() - start

    shortest, steps = min(elapsed(1), elapsed(1)), 6
    # One slow sample would shorten the job, so a second must confirm it.
    while True:
        extra = elapsed(steps) - shortest
        if extra >= SECONDS / 10 and (extra := min(extra, elapsed(steps) - shortest)) >= SECONDS / 20:
            return extra / (steps - 1) * RUNS / runs
        steps = whole_epochs(steps * 3)


def race_the_peak(race: Race, rivals: Mapping[str, Callable[[], object]], rounds: int) -> float:
    """The best peak between the rounds. The rivals' times are left in `race.samples`."""
    peaks: list[float] = []
    race({"peak": lambda: peaks.append(fma_peak(usable_cores())), **rivals}, rounds, warm_up=False)
    return max(peaks)


def share_of_peak(race: Race, workload: Workload, rounds: int = 2) -> tuple[float, float, float]:
    """The share, the seconds per model-step, and the peak: each side's best round, as noise only slows."""
    runs, steps = run_count(race), steps_to_last(race, workload)
    peak = race_the_peak(race, {"native": native(workload, range(runs), steps)}, rounds)
    per_step = min(race.samples["native"]) / (runs * steps)
    return workload.flops / per_step / peak, per_step, peak
