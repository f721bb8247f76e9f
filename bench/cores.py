"""Simulates how busy a study keeps many cores, from the CPU times of a real run on one thread.

    python -m bench.cores [STUDY ...] [--cores 64]

A wave is the runs of one arm in one phase, and waves follow each other. Within one, the Python thread gets
each run going in turn, and the executor's own rule lends out the idle cores. Lent cores are taken to help
perfectly, up to what a plan can use, so the figures are upper bounds.
"""

import argparse
import importlib
import time
from contextlib import ExitStack
from dataclasses import dataclass
from unittest import mock

from stagebench.runner import worker
from stagebench.studies import NAMES
from stagebench.training.executor import helpers_for
from stagebench_kernels import _native

KERNEL_CALLS = ("train", "differentiate")


@dataclass
class Wave:
    runs: int
    python: float = 0.0  # CPU seconds, of all its runs
    kernels: float = 0.0
    useful: int = 1  # threads that one run can use


def measure(study) -> tuple[list[Wave], float]:
    """The waves, and the seconds outside them."""
    waves: list[Wave] = []
    run_jobs = worker.run_jobs

    def watched_jobs(recipe, jobs, **options):
        waves.append(wave := Wave(len(jobs)))
        start = time.process_time()
        yield from run_jobs(recipe, jobs, **options)
        wave.python = time.process_time() - start - wave.kernels

    def watched(call):
        def timed(plans, *arguments):
            start = time.thread_time()
            try:
                return call(plans, *arguments)
            finally:
                waves[-1].kernels += time.thread_time() - start
                if isinstance(plans, list):
                    waves[-1].useful = plans[0][0].useful_threads

        return timed

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(worker, "run_jobs", watched_jobs))
        for name in KERNEL_CALLS:
            stack.enter_context(mock.patch.object(_native, name, watched(getattr(_native, name))))
        start = time.process_time()
        study.run(out=None, threads=1, quiet=True)
        total = time.process_time() - start
    return waves, total - sum(wave.python + wave.kernels for wave in waves)


def simulate(wave: Wave, cores: int) -> float:
    """The wave's seconds on that many cores."""
    now, started, left = 0.0, 0, []
    while started < wave.runs or left:
        sharing, lent, speeds = len(left) if started == wave.runs else cores, 0, []
        for _ in left[:cores]:
            speeds.append(1 + helpers_for(wave.useful, sharing, cores, lent))
            lent += speeds[-1] - 1
        arrival = (started + 1) * wave.python / wave.runs - now if started < wave.runs else float("inf")
        span = min([arrival, *(work / speed for work, speed in zip(left, speeds, strict=False))])
        left[: len(speeds)] = [work - span * speed for work, speed in zip(left, speeds, strict=False)]
        now, left = now + span, [work for work in left if work > 1e-9]
        if span == arrival:
            started += 1
            left.append(wave.kernels / wave.runs)
    return now


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="*", default=NAMES)
    parser.add_argument("--cores", type=int, default=64)
    options = parser.parse_args()
    print(
        "study                 runs  largest wave  threads a run kernels s  Python s  simulated s  busy cores"
    )
    for name in options.studies:
        waves, outside = measure(importlib.import_module(f"stagebench.studies.{name}").study())
        kernels, python = sum(w.kernels for w in waves), outside + sum(w.python for w in waves)
        seconds = outside + sum(simulate(wave, options.cores) for wave in waves)
        print(
            f"{name:20}  {sum(w.runs for w in waves):4}  {max(w.runs for w in waves):12}  "
            f"{max(w.useful for w in waves):13}  {kernels:8.1f}  {python:8.1f}  {seconds:11.1f}  "
            f"{(kernels + python) / seconds:10.1f}"
        )


if __name__ == "__main__":
    main()
