"""Trains a study's jobs in this process, and reduces each finished run to plain data."""

import contextlib
import copy
import dataclasses
import json
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from stagebench.options import Options
from stagebench.runner.blame import blame
from stagebench.runner.evaluation import Evaluator, Scored
from stagebench.runner.inheritance import copy_initial_values, erased_initialisation
from stagebench.runner.runs import VERSIONS, Candidate, Result, StudyJob
from stagebench.runner.seeding import data_of
from stagebench.spec import Arm, StudySpec
from stagebench.training.interface import (
    Findings,
    Job,
    Recipe,
    Run,
    call_with,
    keywords_of,
    run_jobs,
    seed_all,
)
from stagebench_kernels import _native
from stagebench_kernels.errors import InputError

Announce = Callable[[str], None]
Advance = Callable[[float], None]
Finished = Generator[tuple[StudyJob, Result], None, None]
# Trains the jobs, calls `advance` with each share of a run done, and yields results as they come.
Execute = Callable[[Sequence[StudyJob], Advance], Finished]
Sources = Mapping[int, Run]  # by seed

_ENGINE_OPTIONS = ("engine", "device", "threads")


class Worker:
    """The study's arms are complete."""

    def __init__(self, study: StudySpec, options: Options, announce: Announce = lambda line: None) -> None:
        self.study, self.options, self._announce = study, options, announce
        self.data = data_of(study.track)
        self._arms = {arm.name: arm for arm in study.arms}
        self._sources: dict[str, Scored] = {}  # trained again rather than loaded: a saved run holds no model
        self._notes: dict[str, str] = {}
        self._findings = {arm: Findings() for arm in study.arms}  # an arm's phases share their trial steps
        self._erased: set[tuple[str, int, str]] = set()  # arm, seed and config

    def execute(self, jobs: Sequence[StudyJob], advance: Advance) -> Finished:
        with contextlib.closing(self._train(jobs, advance, as_sources=False)) as finished:
            for job, scored in finished:
                yield job, self._result(job, scored)

    def recipe(self, arm: Arm, sources: Sources) -> Recipe:
        assert arm.model is not None and arm.loss is not None and arm.optimizer is not None

        def extras(seed: int) -> dict[str, Any]:
            # A copy of the source, so that what one run does to it cannot reach the next.
            return {"data": self.data(seed)} | ({"source": copy.deepcopy(sources[seed])} if sources else {})

        def initialise(model: nn.Module, job: Job) -> None:
            baseline = self._initial_baseline(arm, job, extras)
            if baseline is not None:
                erased = copy_initial_values(baseline, model, sources[job.seed].model if sources else None)
                if erased:
                    self._erased.add((arm.name, job.seed, repr(job.config)))
                    self._announce(erased_initialisation(arm.name))

        return Recipe(
            arm.model,
            lambda seed: self.data(seed).train,
            arm.loss,
            epochs=self.study.epochs,
            batch_size=self.study.batch_size,
            optimizer=arm.optimizer,
            groups=arm.groups,
            schedule=arm.schedule,
            after_step=arm.after_step,
            procedure=arm.procedure,
            extras=extras,
            initialise=initialise if arm.copy_init else None,
        )

    def evaluator(self, arm: Arm, is_source: bool = False) -> Evaluator:
        return Evaluator(self.study, arm, self.data, self.options.device, is_source)

    def engine_options(self, arm: Arm) -> dict[str, Any]:
        def announce(line: str) -> None:
            self._notes[arm.name] = f"arm {arm.name!r}: {line}"
            self._announce(self._notes[arm.name])

        return {name: getattr(self.options, name) for name in _ENGINE_OPTIONS} | {"announce": announce}

    def run_jobs(
        self, arm: Arm, recipe: Recipe, jobs: Sequence[Job], **overrides: Any
    ) -> Generator[tuple[int, Run], None, None]:
        return run_jobs(recipe, jobs, findings=self._findings[arm], **self.engine_options(arm) | overrides)

    def blame(self, arm: Arm) -> contextlib.AbstractContextManager[None]:
        """The engines report the user's mistakes as InputErrors. Any other error is ours."""
        return blame(f"arm {arm.name!r}", arm.model, catching=InputError)

    def _initial_baseline(
        self, arm: Arm, job: Job, extras: Callable[[int], Mapping[str, Any]]
    ) -> nn.Module | None:
        """The baseline's model as it starts on this seed, or None if the arm's is that already."""
        baseline = self.study.baseline
        assert baseline.model is not None
        config = {
            key: job.config[key] if job.config.get(key, ...) in values else values[0]
            for key, values in baseline.grid.items()
        }
        named = keywords_of(baseline.model, 0)
        if arm.model is baseline.model and all(config.get(key) == job.config.get(key) for key in named):
            return None
        if "source" in named and arm.source is not baseline.source:
            return None
        offered = {**config, "seed": job.seed, **extras(job.seed)}
        seed_all(job.seed, torch.device("cpu"))
        return call_with(baseline.model, offered)

    def _train(
        self, jobs: Sequence[StudyJob], advance: Advance | None, as_sources: bool
    ) -> Generator[tuple[StudyJob, Scored], None, None]:
        for group in _grouped(jobs):
            arm = self._arms[group[0].candidate.arm]
            sources = self._trained_sources(group[0].candidate.source, {job.seed for job in group})
            for job in group:
                if sources and sources[job.seed].value is None:  # what builds on a diverged run has diverged
                    yield job, Scored(sources[job.seed].run, None, [], None)
            group = [job for job in group if not sources or sources[job.seed].value is not None]
            if not group:
                continue
            evaluator = self.evaluator(arm, as_sources)
            with self.blame(arm):
                recipe = self.recipe(arm, {seed: source.run for seed, source in sources.items()})
                if any(evaluator.watches(job.seed) for job in group):
                    recipe = dataclasses.replace(recipe, observe=evaluator.observe)
                pairs = [Job(job.candidate.config, job.seed) for job in group]
                runs = self.run_jobs(arm, recipe, pairs, progress=advance)
                with contextlib.closing(runs):
                    for index, run in runs:
                        yield group[index], evaluator.score(run)

    def _trained_sources(self, source: Candidate | None, seeds: set[int]) -> dict[int, Scored]:
        if source is None:
            return {}
        jobs = [StudyJob(source, seed) for seed in sorted(seeds)]
        missing = [job for job in jobs if job.key not in self._sources]
        for job, scored in self._train(missing, None, as_sources=True):
            self._sources[job.key] = scored._replace(run=dataclasses.replace(scored.run, observations=[]))
        return {job.seed: self._sources[job.key] for job in jobs}

    def _result(self, job: StudyJob, scored: Scored) -> Result:
        run, arm = scored.run, self._arms[job.candidate.arm]
        sources = [self._sources[StudyJob(each, job.seed).key].run for each in job.candidate.sources()]
        if sources and run is sources[0]:
            return Result(None, run.engine, _native.active_isa(), versions=VERSIONS)
        costs: dict[str, float | None] = dataclasses.asdict(run.cost)
        if costs["training_flops"] is not None:
            costs["training_flops"] += sum(source.cost.training_flops or 0 for source in sources)
        evaluator = self.evaluator(arm)
        measures = scored.value is not None and evaluator.measures(job.seed)
        steps = -(-len(self.data(job.seed).train[0]) // self.study.batch_size)
        epochs = [run.losses[start : start + steps] for start in range(0, len(run.losses), steps)]
        return Result(
            value=scored.value,
            engine=run.engine,
            isa=_native.active_isa(),
            costs=costs,
            train_curve=[sum(epoch) / len(epoch) for epoch in epochs],
            validation_curve=scored.validation_curve,
            best_epoch=scored.best_epoch,
            measured=evaluator.measure(run) if measures else None,
            engine_note=self._notes.get(arm.name),
            erased_init=(arm.name, job.seed, repr(job.candidate.config)) in self._erased,
            versions=VERSIONS,
        )


def _grouped(jobs: Sequence[StudyJob]) -> list[list[StudyJob]]:
    """Jobs that one recipe serves: those of one arm and one source."""
    groups: dict[str, list[StudyJob]] = {}
    for job in jobs:
        source = job.candidate.source
        groups.setdefault(json.dumps([job.candidate.arm, source and source.identity()]), []).append(job)
    return list(groups.values())
