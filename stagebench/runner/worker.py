"""Trains a study's jobs in this process, and reduces each finished run to plain data."""

import collections
import contextlib
import copy
import dataclasses
import json
import math
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from stagebench.options import Options
from stagebench.runner import scripts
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
from stagebench_kernels.resources import usable_cores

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
        self._notes: dict[str, dict[str, None]] = collections.defaultdict(dict)  # by arm, in order
        # An arm's phases share their trial steps, at each batch size.
        self._findings: dict[tuple[Arm, int], Findings] = collections.defaultdict(Findings)
        self._erased: set[tuple[str, int, str]] = set()  # arm, seed and config
        self._batch_sizes: dict[str, int] = {}  # by job

    def execute(self, jobs: Sequence[StudyJob], advance: Advance) -> Finished:
        trained = [job for job in jobs if self._arms[job.candidate.arm].run is None]
        with contextlib.closing(self._train(trained, advance, as_sources=False)) as finished:
            for job, scored in finished:
                yield job, self._result(job, scored)
        calls = [(job, run) for job in jobs if (run := self._arms[job.candidate.arm].run) is not None]
        data, cores = self.data if self.study.has_track else None, self.options.threads or usable_cores()
        with contextlib.closing(scripts.run_scripts(calls, data, cores)) as results:
            for job_and_result in results:
                advance(1)
                yield job_and_result

    def recipes(self, arm: Arm, sources: Sources, jobs: Sequence[Job]) -> list[tuple[Recipe, dict[int, Job]]]:
        """A recipe for each batch size among the jobs, with the jobs that it serves, by position."""
        recipe = self._recipe(arm, sources)
        if not any("batch_size" in job.config for job in jobs):
            return [(recipe, dict(enumerate(jobs)))]
        if "batch_size" in recipe.keys(len(self.data(jobs[0].seed).train)):
            self._announce(
                f"a function of arm {arm.name!r} names batch_size, so the grid's values go to it alone, and "
                f"the batches keep {recipe.batch_size} rows; to tune the batches, rename that parameter"
            )
            return [(recipe, dict(enumerate(jobs)))]
        by_size: dict[Any, dict[int, Job]] = {}
        for position, (config, seed) in enumerate(jobs):
            rest = {key: value for key, value in config.items() if key != "batch_size"}
            by_size.setdefault(config["batch_size"], {})[position] = Job(rest, seed)
        return [(dataclasses.replace(recipe, batch_size=size), served) for size, served in by_size.items()]

    def _recipe(self, arm: Arm, sources: Sources) -> Recipe:
        assert arm.model is not None and arm.loss is not None and arm.optimizer is not None

        def extras(seed: int) -> dict[str, Any]:
            # A copy of the source, so that what one run does to it cannot reach the next.
            return {"data": self.data(seed)} | ({"source": copy.deepcopy(sources[seed])} if sources else {})

        def initialise(model: nn.Module, job: Job) -> None:
            baseline = self._initial_baseline(arm, job, extras)
            if baseline is not None:
                erased = copy_initial_values(baseline, model, sources[job.seed].model if sources else None)
                if erased:
                    self._erased.add(_start_of(arm, job.seed, job.config))
                    self._announce(erased_initialisation(arm.name))

        return Recipe(
            arm.model,
            lambda seed: self.data(seed).train,
            arm.loss,
            epochs=arm.epochs or self.study.epochs,
            batch_size=self.study.batch_size,
            optimizer=arm.optimizer,
            groups=arm.groups or None,
            schedule=arm.schedule or None,
            after_step=arm.after_step or None,
            procedure=arm.procedure or None,
            extras=extras,
            initialise=initialise if arm.copy_init else None,
            observe_every=self.study.eval_every,
            precision=self.options.precision,
        )

    def evaluator(self, arm: Arm, is_source: bool = False) -> Evaluator:
        return Evaluator(self.study, arm, self.data, self.options.device, is_source)

    def engine_options(self, arm: Arm) -> dict[str, Any]:
        def announce(line: str) -> None:
            self._notes[arm.name][note := f"arm {arm.name!r}: {line}"] = None
            self._announce(note)

        return {name: getattr(self.options, name) for name in _ENGINE_OPTIONS} | {"announce": announce}

    def run_jobs(
        self, arm: Arm, recipe: Recipe, jobs: Sequence[Job], **overrides: Any
    ) -> Generator[tuple[int, Run], None, None]:
        findings = self._findings[arm, recipe.batch_size]
        return run_jobs(recipe, jobs, findings=findings, **self.engine_options(arm) | overrides)

    def blame(self, arm: Arm) -> contextlib.AbstractContextManager[None]:
        """The engines report the user's mistakes as InputErrors. Any other error is ours."""
        return blame(f"arm {arm.name!r}", arm.model, catching=InputError)

    def _initial_baseline(
        self, arm: Arm, job: Job, extras: Callable[[int], Mapping[str, Any]]
    ) -> nn.Module | None:
        """The baseline's model as it starts on this seed, or None if the arm's is that already."""
        baseline = self.study.baseline
        if baseline.model is None:
            return None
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
                    yield job, Scored(sources[job.seed].run, None)
            group = [job for job in group if not sources or sources[job.seed].value is not None]
            if not group:
                continue
            evaluator = self.evaluator(arm, as_sources)
            with self.blame(arm):
                pairs = [Job(job.candidate.config, job.seed) for job in group]
                for recipe, served in self.recipes(arm, {seed: s.run for seed, s in sources.items()}, pairs):
                    if any(evaluator.watches(job.seed) for job in group):
                        observer = dataclasses.replace(evaluator, observing=True)
                        recipe = dataclasses.replace(recipe, observe=observer.observe)
                    its_jobs = [group[position] for position in served]
                    runs = self.run_jobs(arm, recipe, list(served.values()), progress=advance)
                    with contextlib.closing(runs):
                        for index, run in runs:
                            run = dataclasses.replace(run, config=dict(its_jobs[index].candidate.config))
                            self._batch_sizes[its_jobs[index].key] = recipe.batch_size
                            yield its_jobs[index], evaluator.score(run)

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
        steps = -(-len(self.data(job.seed).train[0]) // self._batch_sizes[job.key])
        epochs = [run.losses[start : start + steps] for start in range(0, len(run.losses), steps)]
        return Result(
            value=scored.value,
            engine=run.engine,
            isa=_native.active_isa(),
            costs=costs,
            train_curve=[sum(epoch) / len(epoch) for epoch in epochs],
            validation_curve=[value for _, value in scored.points],
            validation_steps=[step for step, _ in scored.points],
            epoch_steps=steps,
            best_epoch=None if scored.best_step is None else max(1, math.ceil(scored.best_step / steps)),
            metrics=dict(scored.metrics),
            model=type(run.model).__name__,
            measured=evaluator.measure(run) if measures else None,
            engine_note="\n".join(self._notes[arm.name]) or None,
            erased_init=_start_of(arm, job.seed, job.candidate.config) in self._erased,
            versions=VERSIONS,
        )


def _start_of(arm: Arm, seed: int, config: Mapping[str, Any]) -> tuple[str, int, str]:
    """Without the batch size, which a recipe's jobs may lack."""
    return arm.name, seed, repr([item for item in config.items() if item[0] != "batch_size"])


def _grouped(jobs: Sequence[StudyJob]) -> list[list[StudyJob]]:
    """Jobs that one recipe serves: those of one arm and one source."""
    groups: dict[str, list[StudyJob]] = {}
    for job in jobs:
        source = job.candidate.source
        groups.setdefault(json.dumps([job.candidate.arm, source and source.identity()]), []).append(job)
    return list(groups.values())
