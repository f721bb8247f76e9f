"""Calls every function of a study once, so that a mistake shows before the long work starts."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

from stagebench.grids import ranges_in, sampled
from stagebench.runner import leaks, scripts
from stagebench.runner.blame import StudyError
from stagebench.runner.reporting import judged
from stagebench.runner.saving.digests import data_digest
from stagebench.runner.seeding import make_data
from stagebench.runner.spaces import probing_configs
from stagebench.runner.worker import Worker
from stagebench.spec import Arm
from stagebench.training.interface import Job, Run, expand_grid

SEED = 0
# A judge may well fail on the made-up seeds that it gets here, but not in these ways.
_SLIPS = (NameError, KeyError, AttributeError, TypeError, ImportError)


def check_study(worker: Worker, arms: Sequence[Arm]) -> dict[Arm, Run]:
    """Returns the trial run of each arm and of its sources."""
    study = worker.study
    if data_digest(make_data(study.track, SEED)) != data_digest(worker.data(SEED)):
        raise StudyError(
            f"track {study.track.name!r} gave other data when asked again for seed {SEED}, so the arms would "
            f"not be paired: draw from the seed, as in np.random.default_rng(seed)"
        )
    runs: dict[Arm, Run] = {}
    for arm in arms:
        _try_arm(worker, arm, runs)
    leaks.check_initial_weights(worker, arms)
    leaks.check_test_unread(worker, runs)
    if study.signature is not None:
        _try_signature(worker, runs)
    return runs


def _try_arm(worker: Worker, arm: Arm, runs: dict[Arm, Run]) -> None:
    if arm.run is not None:
        return scripts.check_call(arm, worker.study.has_track)
    if arm in runs:
        return
    if arm.source is not None:
        _try_arm(worker, arm.source, runs)
    try:
        runs[arm] = _trial(worker, arm, runs, whole=False)
    except StudyError:
        if arm.source is None:
            raise
        runs[arm.source] = _trial(worker, arm.source, runs, whole=True)  # the arm may need a real one
        runs[arm] = _trial(worker, arm, runs, whole=False)
    if not runs[arm].diverged:
        worker.evaluator(arm).validated(runs[arm].evaluated, SEED, checked=True)
        worker.evaluator(arm).tested(runs[arm].evaluated, SEED, checked=True)


def _trial(worker: Worker, arm: Arm, runs: dict[Arm, Run], whole: bool) -> Run:
    """One step, unless the whole run is wanted or the arm has a procedure, which cannot be cut short.

    It tries each value of the arm's own keywords, and returns the run of the first config.
    """
    if arm.source is not None and runs[arm.source].diverged:
        return runs[arm.source]
    sources, trials = {SEED: runs[arm.source]} if arm.source else {}, []
    with worker.blame(arm):
        ends = (0, 1) if ranges_in(arm.grid) else (0,)
        jobs = [Job(config, SEED) for end in ends for config in expand_grid(sampled(arm.grid, [end]))]
        for recipe, served in worker.recipes(arm, sources, jobs):
            recipe.check([job.config for job in served.values()], columns=len(worker.data(SEED).train))
        configs = probing_configs(arm.grid)[: 1 if whole else None]
        for recipe, served in worker.recipes(arm, sources, [Job(config, SEED) for config in configs]):
            if recipe.procedure is None and not whole:
                recipe = dataclasses.replace(recipe, procedure=operator.methodcaller("train", 1))
            # So few runs may get another engine than the study's will, so that is no news.
            trials.append(
                dict(worker.run_jobs(arm, recipe, [*served.values()], announce=lambda line: None))[0]
            )
    return dataclasses.replace(trials[0], config=configs[0])


def _try_signature(worker: Worker, runs: dict[Arm, Run]) -> None:
    study = worker.study
    assert study.signature is not None

    def measured(arm: Arm) -> list[dict[str, Any]]:
        """Two equal seeds, or none if the trial diverged."""
        measure, run = worker.evaluator(arm).measure, runs[arm]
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
