"""Whole jobs: short ones, large ones, sparse against dense, and the main job."""

import operator
import resource
import statistics
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import pytest

from bench.models import GAIN_SPARSE, REFERENCE
from bench.peers import loops
from bench.throughput import race_the_peak, run_count, steps_to_last

MLP = REFERENCE["MLP"]


def test_a_short_job(race):
    seeds, steps = range(run_count(race)), 285 if race.timed else 19
    rivals = {"native": loops.native(MLP, seeds, steps), "eager": lambda: loops.eager(MLP, seeds, steps)()}
    seconds = race(rivals, rounds=2)
    race.record(
        "24 MLP runs of 285 steps: against the eager loop", seconds["eager"] / seconds["native"], target=20
    )
    race.note("24 MLP runs of 285 steps: seconds, native", seconds["native"])


def test_ten_times_the_runs(race):
    few, steps = (100, 285) if race.timed else (2, 19)
    seconds = race({runs: loops.native(MLP, range(runs), steps) for runs in (few, 10 * few)}, 2, False)
    race.record("1,000 MLP runs: throughput against 100", 10 * seconds[few] / seconds[10 * few], target=0.9)


def peak_megabytes(runs):
    loops.native(MLP, range(runs), 19)()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def test_memory_of_ten_times_the_runs(race):
    """What grows is the results: a trained module for each run, whose weights alone take 22 KB."""
    few = 100 if race.timed else 2
    with ProcessPoolExecutor(1, get_context("forkserver")) as fresh:
        before, after = fresh.map(peak_megabytes, [few, 10 * few])
    race.note("1,000 MLP runs: KB of peak memory for each further run", 1024 * (after - before) / (9 * few))


@pytest.mark.parametrize("subject", GAIN_SPARSE)
def test_sparse_against_dense(race, subject):
    dense, sparse = GAIN_SPARSE[subject]
    seeds, steps = range(run_count(race)), steps_to_last(race, dense)
    flops_saved = 1 - sparse.flops / dense.flops
    rivals = {"dense": loops.native(dense, seeds, steps), "sparse": loops.native(sparse, seeds, steps)}
    peak = race_the_peak(
        race, rivals, rounds=2 if flops_saved > 0.2 else 5
    )  # a small saving is easily lost in the noise
    time_saved = 1 - statistics.median(map(operator.truediv, race.samples["sparse"], race.samples["dense"]))
    race.note(f"{subject}: FLOPs saved", flops_saved)
    race.record(f"{subject}: wall-clock saved", time_saved)
    race.record(f"{subject}: wall-clock saving over FLOP saving", time_saved / flops_saved, target=0.7)
    share = dense.flops * len(seeds) * steps / min(race.samples["dense"]) / peak
    race.record(f"{subject}: the dense arm's share of peak", share, target=0.5)


def job_size(race):
    return [] if race.timed else ["joint_missingness", "--seeds", "2", "--set", "epochs=2"]


def test_the_main_job(race, tmp_path):
    """From start to exit. The tracked figure is under stage2, whose runs are the same on every machine."""
    command = [sys.executable, "-m", "stagebench.run", *job_size(race), "--out", tmp_path, "--protocol"]
    rivals = {each: partial(subprocess.run, [*command, each], check=True) for each in ("stage2", "strict")}
    seconds = race(rivals, rounds=1, warm_up=False)
    race.record("the main job: strict over stage2", seconds["strict"] / seconds["stage2"], at_most=1.6)
    race.record("the main job: seconds", seconds["stage2"])


def test_the_main_job_against_eager(race, tmp_path, pytestconfig):
    if not pytestconfig.getoption("--long"):
        pytest.skip("it takes minutes, so it needs --long")
    command = [sys.executable, "-m", "stagebench.run", *job_size(race), "--out", tmp_path, "--engine"]
    rivals = {each: partial(subprocess.run, [*command, each], check=True) for each in ("compiled", "eager")}
    seconds = race(rivals, rounds=1, warm_up=False)
    race.record("the main job: against eager", seconds["eager"] / seconds["compiled"], target=4)
