"""Calls every function of a study once, so that a mistake shows before the long work starts."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

from stagebench.runner.blame import StudyError
from stagebench.runner.grids import grid_of, probing_configs
from stagebench.runner.inheritance import source_of
from stagebench.runner.reporting import judged
from stagebench.runner.saving.digests import data_digest
from stagebench.runner.seeding import make_data
from stagebench.runner.worker import Worker
from stagebench.spec import Arm
from stagebench.training.handle import Run
from stagebench.training.process import resolve_device
from stagebench.training.recipe import Job, expand_grid
from stagebench_kernels.errors import InputError

SEED = 0
# A judge may well fail on the made-up seeds that it gets here, but not in these ways.
_SLIPS = (NameError, KeyError, AttributeError, TypeError, ImportError)


def check_device(device: str, engine: str) -> None:
    if device == "cuda" and engine == "native":
        raise InputError("the native engine runs on the CPU; on cuda choose from eager, vmap, compiled")
    resolve_device(device)


def check_study(worker: Worker, arms: Sequence[Arm]) -> dict[str, Run]:
    """Returns the trial run of each arm and of its sources."""
    study = worker.study
    if data_digest(make_data(study.track, SEED)) != data_digest(worker.data(SEED)):
        raise StudyError(
            f"track {study.track.name!r} gave other data when asked again for seed {SEED}, so the arms would "
            f"not be paired: draw from the seed, as in np.random.default_rng(seed)"
        )
    runs: dict[str, Run] = {}
    for arm in arms:
        _try_arm(worker, arm, runs)
    if study.signature is not None:
        _try_signature(worker, runs)
    return runs


def _try_arm(worker: Worker, arm: Arm, runs: dict[str, Run]) -> None:
    if arm.name not in runs:
        source = source_of(worker.study, arm)
        if source is not None:
            _try_arm(worker, source, runs)
        try:
            run = _trial(worker, arm, runs, whole=False)
        except StudyError:
            if source is None:
                raise
            runs[source.name] = _trial(worker, source, runs, whole=True)  # the arm may need a real one
            run = _trial(worker, arm, runs, whole=False)
        if not run.diverged:
            for split in ("validation", "test"):
                worker.evaluator(arm).metric(run.evaluated, SEED, split, checked=True)
        runs[arm.name] = run


def _trial(worker: Worker, arm: Arm, runs: dict[str, Run], whole: bool) -> Run:
    """One step, unless the whole run is wanted or the arm has a procedure, which cannot be cut short.

    It tries each value of the arm's own keywords, and returns the run of the first config.
    """
    source = source_of(worker.study, arm)
    if source is not None and runs[source.name].diverged:
        return runs[source.name]
    grid = grid_of(worker.study, arm)
    with worker.blame(arm):
        recipe = worker.recipe(arm, {SEED: runs[source.name]} if source else None)
        recipe.check(expand_grid(grid), columns=len(worker.data(SEED).train))
        if recipe.procedure is None and not whole:
            recipe = dataclasses.replace(recipe, procedure=operator.methodcaller("train", 1))
        jobs = [Job(config, SEED) for config in probing_configs(grid)[: 1 if whole else None]]
        # So few runs may get another engine than the study's will, so that is no news.
        return dict(worker.run_jobs(arm, recipe, jobs, announce=lambda line: None))[0]


def _try_signature(worker: Worker, runs: dict[str, Run]) -> None:
    study = worker.study
    assert study.signature is not None

    def measured(arm: Arm) -> list[dict[str, Any]]:
        """Two equal seeds, or none if the trial diverged."""
        measure, run = worker.evaluator(arm).measure, runs[arm.name]
        try:
            return [] if run.diverged else [measure(run)] * 2
        except StudyError:  # perhaps only because one step is not a trained model
            run = _trial(worker, arm, runs, whole=True)
            return [] if run.diverged else [measure(run)] * 2

    baseline = measured(study.baseline)
    for idea in map(measured, study.ideas):
        try:
            if baseline and idea:
                judged(study.signature, baseline, idea)
        except StudyError as error:
            if isinstance(error.__cause__, _SLIPS):
                raise
