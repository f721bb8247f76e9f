"""Trains a study's jobs in this process, and reduces each finished run to plain data."""

import collections
import contextlib
import copy
import json
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import replace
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
from stagebench.spec import SWITCHABLE, Arm, StudySpec
from stagebench.training.interface import (
    Findings,
    Job,
    Recipe,
    Run,
    call_with,
    keyword_names,
    run_jobs,
    seed_all,
)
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
        self._notes: dict[str, dict[str, None]] = collections.defaultdict(dict)  # by arm, in order
        # An arm's phases share their trial steps, at each batch size.
        self._findings: dict[tuple[Arm, int], Findings] = collections.defaultdict(Findings)
        self._erased: set[tuple[Arm, str]] = set()  # each job by its repr

    def execute(self, jobs: Sequence[StudyJob], advance: Advance) -> Finished:
        trained = [job for job in jobs if self._arms[job.candidate.arm].run is None]
        with contextlib.closing(self._train(trained, advance, as_sources=False)) as finished:
            for job, scored in finished:
                yield job, scored.result
        calls = [(job, run) for job in jobs if (run := self._arms[job.candidate.arm].run) is not None]
        data = self.data if self.study.has_track else None
        yield from scripts.run_scripts(calls, data, self.options.cores, advance)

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
        return [(replace(recipe, batch_size=size), served) for size, served in by_size.items()]

    def _recipe(self, arm: Arm, sources: Sources) -> Recipe:
        assert arm.model is not None and arm.loss is not None and arm.optimizer is not None

        def extras(seed: int) -> dict[str, Any]:
            # A copy of the source, so that what one run does to it cannot reach the next.
            return {"data": self.data(seed)} | ({"source": copy.deepcopy(sources[seed])} if sources else {})

        def initialise(model: nn.Module, job: Job) -> None:
            baseline = self._initial_baseline(arm, job, extras)
            trained = sources[job.seed].model if sources else None
            if baseline is not None and copy_initial_values(baseline, model, trained):
                self._erased.add((arm, repr(job)))
                self._announce(erased_initialisation(arm.name))

        return Recipe(
            arm.model,
            lambda seed: self.data(seed).train,
            arm.loss,
            epochs=arm.epochs or self.study.epochs,
            batch_size=self.study.batch_size,
            optimizer=arm.optimizer,
            **{part: getattr(arm, part) for part in SWITCHABLE},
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
        named = keyword_names(baseline.model, 0)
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
            diverged = {seed: source for seed, source in sources.items() if source.result.value is None}
            for job in group:
                if job.seed in diverged:  # what builds on a diverged run has diverged
                    run, result = diverged[job.seed]
                    yield job, Scored(run, Result(None, result.engine, result.isa, versions=VERSIONS))
            if group := [job for job in group if job.seed not in diverged]:
                with self.blame(arm):
                    yield from self._train_group(self.evaluator(arm, as_sources), group, sources, advance)

    def _train_group(
        self, evaluator: Evaluator, jobs: list[StudyJob], sources: dict[int, Scored], advance: Advance | None
    ) -> Generator[tuple[StudyJob, Scored], None, None]:
        arm, pairs = evaluator.arm, [Job(job.candidate.config, job.seed) for job in jobs]
        for recipe, served in self.recipes(arm, {seed: each.run for seed, each in sources.items()}, pairs):
            if any(evaluator.watches(job.seed) for job in jobs):
                recipe = replace(recipe, observe=replace(evaluator, observing=True).observe)
            its_jobs, its_pairs = [jobs[position] for position in served], list(served.values())
            with contextlib.closing(self.run_jobs(arm, recipe, its_pairs, progress=advance)) as runs:
                for index, run in runs:
                    job, is_erased = its_jobs[index], (arm, repr(its_pairs[index])) in self._erased
                    run, result = evaluator.score(replace(run, config=dict(job.candidate.config)))
                    if sources:  # whose figure includes their own sources'
                        result.costs["training_flops"] += sources[job.seed].result.costs["training_flops"]
                    note = "\n".join(self._notes[arm.name]) or None
                    yield job, Scored(run, replace(result, engine_note=note, erased_init=is_erased))

    def _trained_sources(self, source: Candidate | None, seeds: set[int]) -> dict[int, Scored]:
        if source is None:
            return {}
        jobs = [StudyJob(source, seed) for seed in sorted(seeds)]
        missing = [job for job in jobs if job.key not in self._sources]
        for job, scored in self._train(missing, None, as_sources=True):
            self._sources[job.key] = scored
        return {job.seed: self._sources[job.key] for job in jobs}


def _grouped(jobs: Sequence[StudyJob]) -> list[list[StudyJob]]:
    """Jobs that one recipe serves: those of one arm and one source."""
    groups: dict[str, list[StudyJob]] = {}
    for job in jobs:
        source = job.candidate.source
        groups.setdefault(json.dumps([job.candidate.arm, source and source.identity()]), []).append(job)
    return list(groups.values())
