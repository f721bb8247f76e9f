"""Trains a list of jobs of one recipe, and hands each run over as it finishes."""

import dataclasses
import functools
import sys
import time
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from stagebench.training.admission import Admission, Findings
from stagebench.training.engines.choice import fast_engines
from stagebench.training.gpu import full_precision
from stagebench.training.handle import Run, carry_out
from stagebench.training.memory import Memory
from stagebench.training.process import borrowed, resolve_device
from stagebench.training.recipe import ENGINES, Job, Recipe, check_count
from stagebench.training.replay import Mismatch, Unconfirmed
from stagebench.training.scheduler import Entangled, Scheduler
from stagebench.training.start import Starter
from stagebench.training.streams import Streams
from stagebench.training.trainer import Lane, Trainer
from stagebench_kernels import resources
from stagebench_kernels.errors import InputError
from stagebench_kernels.source import definition_line


def run_jobs(
    recipe: Recipe,
    jobs: Sequence[Job],
    *,
    engine: str = "compiled",
    device: str | torch.device = "cpu",
    threads: int | None = None,
    progress: Callable[[float], None] | None = None,
    announce: Callable[[str], None] | None = None,
    kept_runs: int = 1,
    findings: Findings | None = None,
) -> Generator[tuple[int, Run], None, None]:
    """Yields (index into jobs, run). Only a bounded number of runs is under way; closing it stops them.

    `progress` gets increments that add up to 1 for each run. `announce` gets one line for each distinct
    reason for a slower engine; by default it goes to stderr. `kept_runs` is how many finished runs the caller
    holds at once, for the memory estimate. Calls with the same `findings` try each kind of step only once.
    """
    make_trainer = _prepare(Trainer, recipe, jobs, engine, device, threads, announce, kept_runs, findings)
    return _run(make_trainer, recipe, jobs, progress or (lambda _: None))


@dataclass(frozen=True)
class Rehearsal:
    engine: str
    seconds: float  # projected for one run on its own
    parallel: int  # how many such runs go at once


def rehearse(
    recipe: Recipe,
    job: Job,
    *,
    engine: str = "compiled",
    device: str | torch.device = "cpu",
    threads: int | None = None,
    announce: Callable[[str], None] | None = None,
    watch: Callable[[Lane, int], None] | None = None,
) -> Rehearsal:
    """Goes through a run's every stage with a few timed steps of each, and skips the other steps.

    `watch` sees each stretch of steps: the admitted lane, and the number of steps, skipped ones included.
    """
    trainer = _prepare(_Rehearser, recipe, [job], engine, device, threads, announce, 1)()
    trainer.watch = watch
    [(_, run)] = _run(lambda: trainer, recipe, [job], lambda _: None)
    return Rehearsal(run.engine, trainer.seconds, trainer.scheduler.threads if trainer.parallel else 1)


class _Rehearser(Trainer):
    seconds = 0.0
    parallel = True
    watch: Callable[[Lane, int], None] | None = None
    _TIMED_STEPS = 4

    def admit(self, lane: Lane) -> None:
        super().admit(lane)
        self._step_seconds: float | None = None

    def advance(self, lane: Lane, factors: np.ndarray) -> None:
        state, end = lane.state, lane.state.step + len(factors)
        while lane.admitted.until is not None and state.step < end and not state.diverged:
            super().advance(lane, factors[state.step - end :][:1])
        step_seconds, steps, factors = (
            self._step_seconds,
            len(factors),
            factors[len(factors) + state.step - end :],
        )
        if step_seconds is None:
            super().advance(lane, factors[:1])  # pays for imports and first touches
            start, timed = time.perf_counter(), factors[1 : 1 + self._TIMED_STEPS]
            super().advance(lane, timed)
            step_seconds = (time.perf_counter() - start) / max(len(timed), 1)
            if len(timed) and step_seconds < 1e-3:  # so short that the call's own cost would count
                start, more = time.perf_counter(), factors[1 + len(timed) : 64]
                super().advance(lane, more)
                step_seconds = (time.perf_counter() - start) / len(more) if len(more) else step_seconds
            self._step_seconds = step_seconds if len(timed) else None
        self.seconds += step_seconds * steps
        self.parallel &= self.uses_pool(lane)
        if not state.diverged:
            if self.watch is not None:
                self.watch(lane, steps)
            state.losses += state.losses[-1:] * (end - state.step)
            state.step = end
            lane.checkpoint = None


def _prepare(
    kind: Any,
    recipe: Recipe,
    jobs: Sequence[Job],
    engine: str,
    device_name: str | torch.device,
    threads: int | None,
    announce: Callable[[str], None] | None,
    kept_runs: int,
    findings: Findings | None = None,
) -> Callable[[], Any]:
    """Checks the arguments at once, and returns a function that makes a trainer of the given kind."""
    if engine not in ENGINES:
        raise InputError(f"unknown engine {engine!r}: use one of {', '.join(ENGINES)}")
    if engine == "native" and str(device_name).startswith("cuda"):
        raise InputError("the native engine runs on the CPU; on cuda use vmap, eager or compiled")
    device = resolve_device(device_name)
    if threads is not None:
        check_count("threads", threads)
    recipe.check({id(job.config): job.config for job in jobs}.values())
    once = functools.cache(announce or (lambda line: print(f"stagebench: {line}", file=sys.stderr)))
    memory, findings = Memory(device, kept_runs), findings or Findings()

    def make_trainer() -> Any:
        scheduler = Scheduler(int(threads or resources.usable_cores()), Streams(device), memory.available)
        # A rehearsal gets the engine that a large job would.
        engines = fast_engines(engine, scheduler, None if kind is _Rehearser else len(jobs), once)
        with full_precision(device):  # it notes the modes under which the runs will train
            admission = Admission(engine, engines, scheduler, findings, definition_line(recipe.make_model))
        return kind(recipe, admission, scheduler, memory, once)

    return make_trainer


def _run(
    make_trainer: Callable[[], Trainer],
    recipe: Recipe,
    jobs: Sequence[Job],
    progress: Callable[[float], None],
) -> Generator[tuple[int, Run], None, None]:
    reported = dict.fromkeys(range(len(jobs)), 0.0)  # the progress of each job that has not finished

    def report(index: int, fraction: float) -> None:
        if (increment := min(fraction, 1.0) - reported[index]) > 0:
            reported[index] += increment
            progress(increment)

    trainer = make_trainer()
    while reported:
        try:
            for index, run in _schedule(trainer, recipe, {index: jobs[index] for index in reported}, report):
                report(index, 1.0)
                del reported[index]
                yield index, run
        except Entangled as shared:
            trainer = make_trainer()
            trainer.scheduler.alone = True
            trainer.announce(f"training one run at a time: they share `{shared}`, and change it")
        except Mismatch as mismatch:
            trainer = make_trainer()
            trainer.admission.findings.mismatch = str(mismatch)


def _schedule(
    trainer: Trainer, recipe: Recipe, jobs: dict[int, Job], report: Callable[[int, float], None]
) -> Generator[tuple[int, Run], None, None]:
    starter = Starter(recipe, jobs.values(), trainer)

    def body(index: int) -> tuple[int, Run]:
        attempt = functools.partial(
            carry_out, trainer, starter, recipe, jobs[index], functools.partial(report, index)
        )
        try:
            return index, attempt("")
        except Unconfirmed as unconfirmed:
            distrust = str(unconfirmed)
        return index, attempt(distrust)

    # Around the native engine PyTorch gets one thread, so that no result depends on the thread count.
    threads = 1 if trainer.admission.fastest == "native" else trainer.scheduler.threads
    finished = trainer.scheduler.run(functools.partial(body, index) for index in jobs)
    try:
        for _ in jobs:
            with borrowed(trainer.scheduler.streams, threads):
                (index, run), seconds = next(finished)
            yield index, dataclasses.replace(run, cost=dataclasses.replace(run.cost, wall_s=seconds))
    finally:
        with borrowed(trainer.scheduler.streams, threads):
            trainer.scheduler.close()
