"""`stagebench.train`."""

import contextlib
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from stagebench.training.handle import Run
from stagebench.training.jobs import run_jobs
from stagebench.training.recipe import MOST_RUNS, Job, Recipe, axes_of, check_count, expand_grid, listed
from stagebench_kernels.errors import InputError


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
