"""Training throughput as a share of the machine's peak."""

import statistics
import time

from bench.models import Workload
from bench.peers.loops import native, whole_epochs
from bench.race import Race
from stagebench_kernels.peak import fma_peak
from stagebench_kernels.resources import usable_cores

RUNS = 24
SECONDS = 2.0


def run_count(race: Race) -> int:
    return RUNS if race.timed else 2


def steps_to_last(race: Race, workload: Workload, seconds: float = SECONDS) -> int:
    """Enough for the native engine to take that long on RUNS runs."""
    if not race.timed:
        return 1
    steps = 1
    while True:
        job = native(workload, range(RUNS), steps)
        start = time.perf_counter()
        job()
        elapsed = time.perf_counter() - start
        if elapsed > seconds / 4:
            return whole_epochs(steps * seconds / elapsed * 1.1)
        steps = whole_epochs(steps * 3)


def share_of_peak(race: Race, workload: Workload, rounds: int = 3) -> tuple[float, float, float]:
    """The share, the seconds per model-step, and the peak: medians, with the peak measured in each round."""
    runs, steps = run_count(race), steps_to_last(race, workload)
    peaks: list[float] = []
    rivals = {
        "peak": lambda: peaks.append(fma_peak(usable_cores())),
        "native": native(workload, range(runs), steps),
    }
    per_step = race(rivals, rounds, warm_up=False)["native"] / (runs * steps)
    peak = statistics.median(peaks)
    return workload.flops / per_step / peak, per_step, peak
