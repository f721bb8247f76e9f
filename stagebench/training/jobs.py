"""Trains a list of jobs of one recipe, and hands each run over as it finishes."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Generator, Sequence
from contextlib import nullcontext

import torch

from stagebench.training.admission import Admission, Findings
from stagebench.training.engines.choice import fast_engines
from stagebench.training.handle import Run, carry_out
from stagebench.training.memory import Memory
from stagebench.training.process import borrowed, resolve_device, separate_recurrent_weights
from stagebench.training.recipe import ENGINES, Job, Recipe, check_count
from stagebench.training.replay import Mismatch, Unconfirmed
from stagebench.training.scheduler import Entangled, Scheduler
from stagebench.training.start import Starter
from stagebench.training.streams import Streams
from stagebench.training.trainer import Lane, Trainer
from stagebench_kernels import resources
from stagebench_kernels.errors import InputError

Finished = Generator[tuple[int, Run], None, None]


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
    rehearsed: type[Lane] | None = None,
) -> Finished:
    """Yields (index into jobs, run). Only a bounded number of runs is under way; closing it stops them.

    `progress` gets increments that add up to 1 for each run. `announce` gets one line for each distinct
    reason for a slower engine; by default it goes to stderr. `kept_runs` is how many finished runs the caller
    holds at once, for the memory estimate. Calls with the same `findings` try each kind of step only once.
    `rehearsed` takes the steps in `Lane`'s place, on the engine that a large job would get.
    """
    if engine not in ENGINES:
        raise InputError(f"unknown engine {engine!r}: use one of {', '.join(ENGINES)}")
    if engine == "native" and str(device).startswith("cuda"):
        raise InputError("the native engine runs on the CPU; on cuda use vmap, eager or compiled")
    device = resolve_device(device)
    if threads is not None:
        check_count("threads", threads)
    recipe.check({id(job.config): job.config for job in jobs}.values())
    once = functools.cache(announce or (lambda line: print(f"stagebench: {line}", file=sys.stderr)))
    memory, findings = Memory(device, kept_runs), findings or Findings()
    findings.rates.update(job.config["lr"] for job in jobs if job.config.get("lr"))
    reported = dict.fromkeys(range(len(jobs)), 0.0)  # the progress of each job that has not finished

    def report(index: int, fraction: float) -> None:
        if progress and (increment := min(fraction, 1.0) - reported[index]) > 0:
            reported[index] += increment
            progress(increment)

    def attempts() -> Finished:
        """The unfinished runs start again whenever the way that they were trained turns out to be unsound."""
        alone = False
        # Beside a GPU the CPU only builds models, for which more threads cost more than they save.
        cores = int(threads or (resources.usable_cores() if device.type == "cpu" else 1))
        while reported:
            scheduler = Scheduler(cores, Streams(device), memory.available)
            scheduler.alone = alone
            engines = fast_engines(engine, scheduler, None if rehearsed else len(jobs), once)
            admission = Admission(recipe, engine, engines, scheduler, findings)
            trainer = Trainer(recipe, admission, memory, once, rehearsed or Lane)
            try:
                for index, run in _schedule(trainer, {index: jobs[index] for index in reported}, report):
                    report(index, 1.0)
                    del reported[index]
                    yield index, run
            except Entangled as shared:
                alone = True
                once(f"training one run at a time: they share `{shared}`, and change it")
            except Mismatch as mismatch:
                findings.mismatch = str(mismatch)

    return attempts()  # so that the arguments are checked at once


def _schedule(trainer: Trainer, jobs: dict[int, Job], report: Callable[[int, float], None]) -> Finished:
    starter, scheduler = Starter(trainer), trainer.scheduler

    def body(index: int) -> tuple[int, Run]:
        attempt = functools.partial(carry_out, starter, jobs[index], functools.partial(report, index))
        try:
            return index, attempt("")
        except Unconfirmed as unconfirmed:
            distrust = str(unconfirmed)
        return index, attempt(distrust)

    # Around the native engine PyTorch gets one thread, so that no result depends on the thread count.
    threads = 1 if trainer.admission.fastest == "native" else scheduler.threads
    stacks = trainer.admission.fastest == "vmap"
    separately = (
        functools.partial(separate_recurrent_weights, scheduler.streams.device) if stacks else nullcontext
    )
    finished = scheduler.run(functools.partial(body, index) for index in jobs)
    try:
        for _ in jobs:
            with borrowed(scheduler.streams, threads), separately():
                (index, run), seconds = next(finished)
            for layer in run.model.modules():
                if isinstance(layer, torch.nn.RNNBase):
                    layer.flatten_parameters()
            yield index, dataclasses.replace(run, cost=dataclasses.replace(run.cost, wall_s=seconds))
    finally:
        with borrowed(scheduler.streams, threads):
            scheduler.close()
