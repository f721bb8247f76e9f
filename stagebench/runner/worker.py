"""Trains a study's jobs in this process, and reduces each finished run to plain data."""

import collections
import contextlib
import copy
import functools
import json
import weakref
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from stagebench.grids import first_config, sampled
from stagebench.options import Options
from stagebench.runner import blocks, budget
from stagebench.runner.blame import blame
from stagebench.runner.evaluation import Evaluator, Scored, Scoring
from stagebench.runner.inheritance import copy_initial_values
from stagebench.runner.runs import VERSIONS, Candidate, Result, StudyJob
from stagebench.runner.seeding import data_of
from stagebench.runner.selection import next_validation, select_of
from stagebench.runner.spaces import probing_configs
from stagebench.spec import SWITCHABLE, Arm, StudySpec, with_sources
from stagebench.tracks.track import Splits
from stagebench.training.interface import (
    Findings,
    Indivisible,
    Job,
    Recipe,
    Run,
    Share,
    Snapshot,
    call_with,
    keyword_names,
    parameters_of,
    run_jobs,
    seed_all,
    seeded,
    shared_state,
)
from stagebench_kernels.errors import InputError

Announce = Callable[[str], None]
Advance = Callable[[float], None]
Finished = Generator[tuple[StudyJob, Result], None, None]
# Trains the jobs, calls `advance` with each share of a run done, and yields results as they come.
Execute = Callable[[Sequence[StudyJob], Advance], Finished]
Sources = Mapping[int, Run]  # by seed

_ENGINE_OPTIONS = ("engine", "device", "threads")
_LARGEST_UNIT = 32  # runs, on a CPU


class Worker:
    """The study's arms are complete."""

    def __init__(self, study: StudySpec, options: Options, announce: Announce = lambda line: None) -> None:
        self.study, self.options, self.announce = study, options, announce
        self.data = data_of(study.track)
        self.arms = {arm.name: arm for arm in study.arms}
        self._sources: dict[str, Scored] = {}  # trained again rather than loaded: a saved run holds no model
        self._notes: dict[str, dict[str, None]] = collections.defaultdict(dict)  # by arm, in order
        # An arm's rounds share their trial steps, at each batch size, until the budget changes.
        self._findings: dict[tuple[Arm, int], tuple[int, Findings]] = {}
        self._sealed = weakref.WeakKeyDictionary[Splits, Splits]()
        self._tested_at_once: set[Arm] = set()
        self._keeps_models = False

    @functools.cached_property
    def scoring(self) -> Scoring:
        study, cut = self.study, None
        if study.protocol == "strict" and study.has_track:
            has_scripts = any(arm.run for arm in study.arms)
            cut = blocks.shared_blocks(self.data, blocks.SCRIPT_BLOCKS if has_scripts else blocks.BLOCKS)
        return Scoring(select_of(study), cut)

    @functools.cached_property
    def budgets(self) -> list[int]:
        """The epochs to try in turn. None are needed if every compared arm has a budget, or a script."""
        study = self.study
        if study.epochs or study.steps or all(arm.run or arm.epochs or arm.steps for arm in study.arms):
            return []
        return budget.budgets(-(-len(self.data(0).train[0]) // study.batch_size))

    def execute(self, jobs: Sequence[StudyJob], advance: Advance) -> Finished:
        """Of arms without a script."""
        for unit in self.units(jobs):
            yield from self.train(unit, advance, Share(len(unit)))

    def units(self, jobs: Sequence[StudyJob]) -> list[list[StudyJob]]:
        """What vmap would stack. That does not depend on the cores, since a stack's size changes its bits."""
        if self.options.device != "cpu":
            return _grouped(jobs)
        by_size: dict[tuple[int, Any], list[StudyJob]] = {}
        for index, group in enumerate(_grouped(jobs)):
            for job in group:
                by_size.setdefault((index, job.candidate.config.get("batch_size")), []).append(job)
        counts = [(group, -(-len(group) // _LARGEST_UNIT)) for group in by_size.values()]
        return [
            group[part * len(group) // count : (part + 1) * len(group) // count]
            for group, count in counts
            for part in range(count)
        ]

    def train(self, jobs: Sequence[StudyJob], advance: Advance, share: Share) -> Finished:
        """Some or all of a unit."""
        with contextlib.closing(self._train(jobs, advance, share, as_sources=False)) as finished:
            for job, scored in finished:
                yield job, scored.result

    def tested(self, job: StudyJob) -> Scored:
        """With the model that was tested."""
        self._keeps_models = True
        [(_, scored)] = self._train([job], lambda runs: None, Share(1), as_sources=False)
        return scored

    def shared_state(self, arm: str) -> Snapshot:
        """All that the functions of the arm's runs can name."""
        study, arms = self.study, with_sources([self.arms[arm]])
        parts = [getattr(each, part) for each in arms for part in ("model", "loss", "optimizer", *SWITCHABLE)]
        metrics = study.track.metric, study.metric, *study.metrics.values()
        return shared_state(*parts, *metrics, study.signature and study.signature.measure)

    def with_notes(self, arm: str, result: Result) -> Result:
        """With what this arm's engine has had to say so far, in whichever process."""
        self._notes[arm].update(dict.fromkeys((result.engine_note or "").splitlines()))
        return replace(result, engine_note="\n".join(self._notes[arm]) or None)

    def recipes(
        self, arm: Arm, sources: Sources, jobs: Sequence[Job], epochs: int | None = None
    ) -> list[tuple[Recipe, dict[int, Job]]]:
        """A recipe for each batch size among the jobs, with the jobs that it serves, by position.

        Where the budget is yet to be found, `epochs` is the one to try, by default the first.
        """
        recipe = self._recipe(arm, sources, epochs)
        if not any("batch_size" in job.config for job in jobs):
            return [(recipe, dict(enumerate(jobs)))]
        is_named = "batch_size" in recipe.keys(len(self.data(jobs[0].seed).train))
        by_size: dict[Any, dict[int, Job]] = {}
        for position, (config, seed) in enumerate(jobs):
            passed = {key: value for key, value in config.items() if is_named or key != "batch_size"}
            by_size.setdefault(config["batch_size"], {})[position] = Job(passed, seed)
        return [(replace(recipe, batch_size=size), served) for size, served in by_size.items()]

    def _recipe(self, arm: Arm, sources: Sources, epochs: int | None) -> Recipe:
        assert arm.model is not None and arm.loss is not None and arm.optimizer is not None
        study = self.study

        def initialise(model: nn.Module, job: Job) -> None:
            if sources and not model.training:  # it is the source's, which comes in evaluation mode
                model.train()
            if arm.copy_init and (baseline := self._initial_baseline(arm, job, sources)) is not None:
                copy_initial_values(baseline, model, sources[job.seed].model if sources else None)

        steps = arm.steps or (None if arm.epochs else study.steps)
        return Recipe(
            arm.model,
            lambda seed: self.data(seed).train,
            arm.loss,
            epochs=1 if steps else arm.epochs or study.epochs or epochs or self.budgets[0],
            steps=steps,
            batch_size=study.batch_size,
            optimizer=arm.optimizer,
            **{part: getattr(arm, part) for part in SWITCHABLE},
            extras=functools.partial(self._extras, sources),
            initialise=initialise if arm.copy_init or sources else None,
            observe_every=study.eval_every or functools.partial(next_validation, steps is None),
            precision=self.options.precision,
        )

    def _extras(self, sources: Sources, seed: int) -> dict[str, Any]:
        # A copy of the source, so that what one run does to it cannot reach the next.
        source = {"source": copy.deepcopy(sources[seed])} if sources else {}
        if (data := self.data(seed)) not in self._sealed:
            self._sealed[data] = data.for_training()
        return {"data": self._sealed[data], **source}

    def evaluator(self, arm: Arm, is_source: bool = False) -> Evaluator:
        at_once = arm in self._tested_at_once
        how = self.options.device, self.scoring, is_source, at_once, self._keeps_models
        return Evaluator(self.study, arm, self.data, *how)

    def engine_options(self, arm: Arm) -> dict[str, Any]:
        def announce(line: str) -> None:
            self._notes[arm.name].update(dict.fromkeys((note := f"arm {arm.name!r}: {line}").splitlines()))
            self.announce(note)

        return {name: getattr(self.options, name) for name in _ENGINE_OPTIONS} | {"announce": announce}

    def run_jobs(
        self, arm: Arm, recipe: Recipe, jobs: Sequence[Job], **overrides: Any
    ) -> Generator[tuple[int, Run], None, None]:
        epochs, findings = self._findings.get((arm, recipe.batch_size), (0, Findings()))
        findings = findings if epochs == recipe.epochs else Findings()
        self._findings[arm, recipe.batch_size] = recipe.epochs, findings
        findings.rates.update(filter(None, sampled(arm.grid).get("lr", ())))  # the jobs may have only some
        return run_jobs(recipe, jobs, findings=findings, **self.engine_options(arm) | overrides)

    def blame(self, arm: Arm) -> contextlib.AbstractContextManager[None]:
        """The engines report the user's mistakes as InputErrors. Any other error is ours."""
        return blame(f"arm {arm.name!r}", arm.model, catching=InputError)

    def initial_model(self, arm: Arm, job: Job, sources: Sources, stream: int | None = None) -> nn.Module:
        """The global generators are seeded with `stream`, by default the job's seed, and not restored."""
        assert arm.model is not None
        offered = {**job.config, "seed": job.seed, **self._extras(sources, job.seed)}
        seed_all(job.seed if stream is None else stream, torch.device("cpu"))
        return call_with(arm.model, offered)

    def copying_matters(self, arm: Arm) -> bool:
        """Whether `copy_init` may change what the arm starts from."""
        if arm.model is None or arm is self.study.baseline:
            return False
        if "source" in keyword_names(arm.model, 0):
            return True
        with blame(f"arm {arm.name!r}", arm.model), seeded(0, "copying"):
            return any(
                copy_initial_values(baseline, self.initial_model(arm, job, {}))
                for job in (Job(config, 0) for config in probing_configs(arm.grid))
                if (baseline := self._initial_baseline(arm, job, {})) is not None
            )

    def takes_decay(self, arm: Arm) -> bool:
        """Whether a config of the arm may have `wd`. For an optimiser of its own, building it shows that."""
        if arm.run is not None:
            return "wd" in keyword_names(arm.run, 1)
        if not callable(arm.optimizer) or "wd" in (each.name for each in parameters_of(arm.optimizer)):
            return True
        [(recipe, jobs)] = self.recipes(arm, {}, [Job({**probing_configs(arm.grid)[0], "wd": 0.0}, 0)])
        recipe = replace(recipe, procedure=lambda run: None)
        with contextlib.suppress(InputError):
            return bool(
                list(self.run_jobs(arm, recipe, [jobs[0]], engine="eager", announce=lambda line: None))
            )
        return False

    def _initial_baseline(self, arm: Arm, job: Job, sources: Sources) -> nn.Module | None:
        """The baseline's model as it starts on this seed, or None if the arm's is that already."""
        baseline = self.study.baseline
        if baseline.model is None:
            return None
        config = {
            key: job.config[key] if job.config.get(key, ...) in baseline.grid[key] else first
            for key, first in first_config(baseline.grid).items()
        }
        named = keyword_names(baseline.model, 0)
        if arm.model is baseline.model and all(config.get(key) == job.config.get(key) for key in named):
            return None
        if "source" in named and arm.source is not baseline.source:
            return None
        return self.initial_model(baseline, Job(config, job.seed), sources)

    def _train(
        self, jobs: Sequence[StudyJob], advance: Advance, share: Share, as_sources: bool
    ) -> Generator[tuple[StudyJob, Scored], None, None]:
        for group in _grouped(jobs):
            arm = self.arms[group[0].candidate.arm]
            sources = self._trained_sources(
                group[0].candidate.source, {job.seed for job in group}, advance, share
            )
            diverged = {seed: source for seed, source in sources.items() if source.result.value is None}
            for job in group:
                if job.seed in diverged:  # what builds on a diverged run has diverged
                    run, result = diverged[job.seed]
                    yield job, Scored(run, Result(None, result.engine, result.isa, versions=VERSIONS))
            if group := [job for job in group if job.seed not in diverged]:
                with self.blame(arm):
                    again = yield from self._train_group(arm, as_sources, group, sources, advance, share)
                    if again:
                        yield from self._train_group(arm, as_sources, again, sources, _idle(advance), share)

    def _train_group(
        self,
        arm: Arm,
        as_sources: bool,
        jobs: list[StudyJob],
        sources: dict[int, Scored],
        advance: Advance,
        share: Share,
    ) -> Generator[tuple[StudyJob, Scored], None, list[StudyJob]]:
        """Returns the jobs that must be trained again, since their best point could not be brought back."""
        evaluator, shared = self.evaluator(arm, as_sources), share if self.options.device == "cpu" else None
        pairs, again = [Job(job.candidate.config, job.seed) for job in jobs], []
        finished = {seed: each.run for seed, each in sources.items()}
        for recipe, served in self.recipes(arm, finished, pairs, jobs[0].candidate.epochs):
            if any(evaluator.watches(job.seed) for job in jobs):
                recipe = replace(recipe, observe=replace(evaluator, observing=True).observe)
            its_jobs, its_pairs = [jobs[position] for position in served], list(served.values())
            with contextlib.closing(
                self.run_jobs(arm, recipe, its_pairs, progress=advance, share=shared)
            ) as runs:
                for index, run in runs:
                    job = its_jobs[index]
                    if (scored := evaluator.score(replace(run, config=dict(job.candidate.config)))) is None:
                        self._tested_at_once.add(arm)
                        again.append(job)
                        continue
                    run, result = scored
                    if sources:  # whose figure includes their own sources'
                        result.costs["training_flops"] += sources[job.seed].result.costs["training_flops"]
                    yield job, Scored(run, self.with_notes(arm.name, result))
        return again

    def _trained_sources(
        self, source: Candidate | None, seeds: set[int], advance: Advance, share: Share
    ) -> dict[int, Scored]:
        if source is None:
            return {}
        jobs = [StudyJob(source, seed) for seed in sorted(seeds)]

        def train(some: list[StudyJob], is_whole: bool) -> None:
            missing = [job for job in some if job.key not in self._sources]
            alone = replace(share, runs=1, is_whole=is_whole)
            for job, scored in self._train(missing, _idle(advance), alone, as_sources=True):
                self._sources[job.key] = scored

        # Which sources a process still lacks is chance, so on a CPU they share no stack.
        try:
            train(jobs, is_whole=False)
        except Indivisible:
            for job in jobs:
                train([job], is_whole=True)
        return {job.seed: self._sources[job.key] for job in jobs}


def _idle(advance: Advance) -> Advance:
    """For runs that the progress does not count. The caller still gets its chance to interrupt them."""
    return lambda runs: advance(0)


def _grouped(jobs: Sequence[StudyJob]) -> list[list[StudyJob]]:
    """Jobs that one recipe serves: those of one arm, source and budget."""
    groups: dict[str, list[StudyJob]] = {}
    for job in jobs:
        groups.setdefault(json.dumps(replace(job.candidate, config={}).identity()), []).append(job)
    return list(groups.values())
