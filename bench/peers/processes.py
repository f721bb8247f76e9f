"""Keeps peers ready in processes of their own: one with all cores, or a single-threaded one on each core."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch

from bench.models import Workload
from bench.peers.loops import Job
from stagebench_kernels.resources import usable_cores

Peer = Callable[[Workload, Sequence[int], int], Job]
_jobs: dict[str, Job] = {}


def usable_core_numbers() -> list[int]:
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else range(usable_cores())
    return list(cores[: usable_cores()])


def _confine(cores: list[int]) -> None:
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, cores)  # JAX sizes its thread pool by this
    torch.set_num_threads(len(cores))


def _prepare(name: str, peer: Peer, workload: Workload, seeds: Sequence[int], steps: int) -> None:
    _jobs[name] = peer(workload, seeds, steps)


def _run(name: str) -> list[float]:
    return _jobs[name]()


class Processes:
    def __init__(self, cores_of_each: list[list[int]]) -> None:
        self._workers = [
            ProcessPoolExecutor(1, get_context("spawn"), _confine, (cores,)) for cores in cores_of_each
        ]

    def job(self, name: str, peer: Peer, workload: Workload, runs: int, steps: int) -> Job:
        """Shares the runs out. The job replaces an earlier one of that name."""
        workers = self._workers[:runs]
        shares = [range(first, runs, len(workers)) for first in range(len(workers))]
        for pending in [
            w.submit(_prepare, name, peer, workload, s, steps) for w, s in zip(workers, shares, strict=True)
        ]:
            pending.result()

        def job() -> list[float]:
            losses = [pending.result() for pending in [worker.submit(_run, name) for worker in workers]]
            return losses[0]

        return job

    def close(self) -> None:
        for worker in self._workers:
            worker.shutdown()
