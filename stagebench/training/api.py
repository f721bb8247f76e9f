"""`stagebench.train`, and `run_jobs` behind it, which hands each run of a recipe over as it finishes."""

import contextlib
import dataclasses
import functools
import math
import sys
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch

from stagebench.training.checks.memory import Memory
from stagebench.training.engines.protocol import Mismatch, Unconfirmed
from stagebench.training.executor import Entangled, Executor, Share
from stagebench.training.guard.snapshot import Snapshot
from stagebench.training.handle import Run, carry_out
from stagebench.training.process import Streams, borrowed, resolve_device, separate_recurrent_weights
from stagebench.training.recipe import (
    ENGINES,
    MOST_RUNS,
    Job,
    Recipe,
    axes_of,
    check_count,
    expand_grid,
    listed,
)
from stagebench.training.select_engine import Findings, Selector
from stagebench.training.start import Starter
from stagebench.training.trainer import Lane, Trainer
from stagebench_kernels import resources
from stagebench_kernels.errors import InputError

Finished = Generator[tuple[int, Run], None, None]

_ONE_AT_A_TIME = "training one run at a time: they share `{}`, and change it"
_MOST_SHARED_BYTES = 1 << 24  # that are compared whenever a run is about to wait


def train(
    make_model: Callable[..., torch.nn.Module],
    data: Any,
    loss: Callable[..., torch.Tensor],
    *,
    seeds: Iterable[int] = (0,),
    grid: Mapping[str, Any] | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    batch_size: int = 64,
    shuffle: bool = True,
    engine: str = "compiled",
    optimizer: str | Callable[..., Any] = "adam",
    groups: Callable[..., Any] | None = None,
    schedule: Callable[..., float] | None = None,
    after_step: Callable[..., Any] | None = None,
    procedure: Callable[..., Any] | None = None,
    device: str | torch.device = "cpu",
    threads: int | None = None,
    precision: str = "fp32",
) -> list[Run]:
    """Trains one model for each config of the grid and each seed, and returns the runs in that order.

    A run starts from `torch.manual_seed(seed); make_model()`. The caller's random state, thread count and
    tensors are left as they were.

    Args:
        make_model: builds a new model.
        data: a tuple of tensors with one row per sample, or a function of the seed that returns one.
        loss: `loss(model, *batch)` gives a scalar. It may name `progress`, a tensor going from 0 to 1.
        grid: the values to try for `lr`, `wd`, `clip`, and any keyword that one of the functions names.
        epochs, steps: the budget, in one unit or the other. The default is 10 epochs.
        engine: "eager", "vmap", "native", or "compiled" for the fastest that is right.
        optimizer: "adam", "adamw", "sgd", an optimiser class, or a function of the model that returns one
            optimiser or several. It may add their schedulers, to be stepped after each update, or after each
            epoch if "epoch" comes last, and it may name `steps` and `epochs`.
        groups: for the three built-in optimisers, a function of the model that returns dicts of `params`
            with their own `lr` or `wd`.
        schedule: `schedule(step, steps)` gives the factor on every learning rate.
        after_step: called after each update, without gradients, with the model, or with the run's handle if
            its parameter is named `run`.
        procedure: `procedure(run)` trains in stages through the run's handle.
        threads: by default, as many as the CPU affinity and the container's quota allow.
        precision: "fp32", or "bf16" to round the operands of matrix products and convolutions to bfloat16.
    """
    if epochs is not None and steps is not None:
        raise InputError("give train epochs or steps, not both")
    recipe = Recipe(
        make_model,
        data,
        loss,
        Recipe.epochs if epochs is None else epochs,
        batch_size,
        shuffle,
        optimizer,
        groups,
        schedule,
        after_step,
        procedure,
        precision,
        steps,
    )
    grid = axes_of(grid)
    seeds = _checked_seeds(seeds, math.prod(map(len, grid.values())))
    jobs = [Job(config, seed) for config in expand_grid(grid) for seed in seeds]
    finished = run_jobs(recipe, jobs, engine=engine, device=device, threads=threads, kept_runs=len(jobs))
    with contextlib.closing(finished):
        runs = dict(finished)
    return [runs[index] for index in range(len(jobs))]


def _checked_seeds(seeds: Any, configs: int) -> list[int]:
    if not isinstance(seeds, Iterable) or isinstance(seeds, str):
        raise InputError(f"seeds must list the seeds, as in range(8) or [3], not {seeds!r}")
    seeds = listed(seeds, "seeds")
    if (runs := configs * len(seeds)) > MOST_RUNS:
        raise InputError(f"the grid and the seeds make {runs:,} runs; one call trains {MOST_RUNS:,} at most")
    if not seeds:
        raise InputError("seeds is empty")
    for seed in seeds:
        check_count("a seed", seed, least=0)
        if seed >= 2**32:  # PyTorch's CPU generator reads no more bits than that
            raise InputError(f"a seed must be below 2**32, not {seed}")
    return [int(seed) for seed in seeds]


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
    share: Share | None = None,
) -> Finished:
    """Yields (index into jobs, run). Only a bounded number of runs is under way; closing it stops them.

    `progress` gets increments that add up to 1 for each run. `announce` gets one line for each distinct
    reason for a slower engine; by default it goes to stderr. `kept_runs` is how many finished runs the caller
    holds at once, for the memory estimate. Calls with the same `findings` audit each kind of step only once.
    `rehearsed` takes the steps in `Lane`'s place, on the engine that a large job would get.
    """
    if engine not in ENGINES:
        raise InputError(f"unknown engine {engine!r}: use one of {', '.join(ENGINES)}")
    if engine == "native" and str(device).startswith("cuda"):
        raise InputError("the native engine runs on the CPU; on cuda use vmap, eager or compiled")
    device = resolve_device(device)
    if threads is not None:
        check_count("threads", threads)
    recipe.check(configs := {id(job.config): job.config for job in jobs}.values())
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
        take_turns = engine != "eager" and len(jobs) > 1
        shared = functools.partial(_shared_by, recipe, configs) if take_turns else shared_state
        # Code whose state cannot be compared may count on seeing one run after another.
        opaque = take_turns and (shared_state(recipe.after_step).opaque or shared().iterator)
        if alone := bool(opaque):
            once(f"training one run at a time: they share {opaque}, whose state cannot be checked")
        # Beside a GPU the CPU only builds models, for which more threads cost more than they save.
        cores = int(threads or (resources.usable_cores() if device.type == "cpu" else 1))
        runs = share.runs if share else len(jobs)
        while reported:
            executor = Executor(cores, Streams(device), memory.available, shared, share)
            executor.alone = alone
            selector = Selector(recipe, engine, executor, findings, once, None if rehearsed else runs)
            trainer = Trainer(recipe, selector, executor, memory, once, rehearsed or Lane)
            try:
                for index, run in _schedule(trainer, {index: jobs[index] for index in reported}, report):
                    report(index, 1.0)
                    del reported[index]
                    if executor.entangled and reported:
                        once(_ONE_AT_A_TIME.format(executor.entangled))
                    yield index, run
            except Entangled as name:
                alone = True
                once(_ONE_AT_A_TIME.format(name))
            except Mismatch as mismatch:
                findings.mismatch = str(mismatch)

    return attempts()  # so that the arguments are checked at once


def shared_state(*roots: Any) -> Snapshot:
    """Of these objects, and of all that the user's functions among them can name, without running any."""
    return Snapshot(roots, foresees=True, all_values=True, most_bytes=_MOST_SHARED_BYTES)


def _shared_by(recipe: Recipe, configs: Iterable[Mapping[str, Any]]) -> Snapshot:
    """The state through which one run could affect another. What a loss reads is in each run's own trial."""
    values = [value for config in configs for value in config.values()]
    shared = shared_state(recipe.after_step, recipe.optimizer, recipe.procedure, recipe.schedule, *values)
    # The model's methods come with it. It is last, since pretrained weights may use up the bytes.
    iterator = shared.iterator
    shared.add([recipe.make_model, recipe.groups])
    shared.iterator = iterator  # models are built in the order of the jobs, so they may use one up
    return shared


def _schedule(trainer: Trainer, jobs: dict[int, Job], report: Callable[[int, float], None]) -> Finished:
    starter, executor = Starter(trainer), trainer.executor

    def body(index: int) -> tuple[int, Run]:
        attempt = functools.partial(carry_out, starter, jobs[index], functools.partial(report, index))
        try:
            return index, attempt("")
        except Unconfirmed as unconfirmed:
            distrust = str(unconfirmed)
        return index, attempt(distrust)

    # Around the native engine PyTorch gets one thread, so that no result depends on the thread count.
    threads = 1 if trainer.selector.fastest == "native" else executor.torch_threads
    stacks = trainer.selector.fastest == "vmap"
    finished = executor.run(functools.partial(body, index) for index in jobs)
    try:
        for _ in jobs:
            separately = separate_recurrent_weights(executor.streams.device) if stacks else nullcontext()
            with borrowed(executor.streams, threads), separately:
                (index, run), seconds = next(finished)
            for layer in run.model.modules():
                if isinstance(layer, torch.nn.RNNBase):
                    layer.flatten_parameters()
            yield index, dataclasses.replace(run, cost=dataclasses.replace(run.cost, wall_s=seconds))
    finally:
        with borrowed(executor.streams, threads):
            executor.close()
