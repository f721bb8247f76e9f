"""`--dry-run`: each arm's engine, its number of runs, and an estimate of the time."""

import math
import time
from collections.abc import Callable

from rich.console import Group, RenderableType

from stagebench.grids import first_config
from stagebench.options import Options
from stagebench.runner import scripts
from stagebench.runner.inheritance import inherited_by
from stagebench.runner.pool.scheduler import PATIENCE_S
from stagebench.runner.preflight import SEED, check_study
from stagebench.runner.printout import new_table, plain_text
from stagebench.runner.progress import Display
from stagebench.runner.selection import validation_count
from stagebench.runner.study_protocol import Protocol
from stagebench.runner.suite_session import in_task, suite_options
from stagebench.spec import Arm, StudySpec, SuiteSpec
from stagebench.training.interface import Job, Rehearsal, Share, rehearse


class DryRun:
    """A study that has passed its checks, and the arms that it would train."""

    def __init__(self, study: StudySpec, options: Options) -> None:
        self.protocol = Protocol(study, options, Display(study.name).say)
        self.worker = self.protocol.worker
        self.trials = check_study(
            self.worker,
            [*self.protocol.main_arms, *self.protocol.controls, *self.protocol.rescaled.shorter[:1]],
        )
        self.planned = self.protocol.planned_runs()
        self.epochs = self.worker.budgets[1] if self.worker.budgets else self.protocol.study.epochs
        self.arms = [arm for arm in self.protocol.study.arms if arm in self.planned and not arm.run]

    def rehearse(self, arm: Arm, watch: Callable[..., None] | None = None) -> Rehearsal:
        """At the arm's first config, on its source's trial run. A budget to be found is the second to try."""
        worker, job = self.worker, Job(first_config(arm.grid), SEED)
        with worker.blame(arm):
            sources = {SEED: self.trials[arm.source]} if arm.source else {}
            [(recipe, jobs)] = worker.recipes(arm, sources, [job], self.epochs)
            share = Share(1) if worker.options.device == "cpu" else None
            return rehearse(recipe, jobs[0], watch=watch, share=share, **worker.engine_options(arm))


def plan_table(study: StudySpec | SuiteSpec, options: Options) -> RenderableType:
    if isinstance(study, StudySpec):
        return _plan(study, options)[0]
    options = suite_options(study, options)
    plans = []
    for task in study.studies:
        with in_task(task):
            plans.append(_plan(task, options))
    tables, runs, seconds = zip(*plans, strict=True)
    return Group(
        *tables, "", plain_text(f"{study.name}: {sum(runs)} runs, about {_duration(sum(seconds))}", "bold")
    )


def _plan(study: StudySpec, options: Options) -> tuple[RenderableType, int, float]:
    """Also returns the runs and the seconds."""
    dry = DryRun(study, options)
    protocol, study = dry.protocol, dry.protocol.study
    sources = {arm.source for arm in dry.arms}
    seeds = len({*protocol.plan.seeds[: protocol.plan.first], *range(protocol.looks[0])})
    rows = []
    for arm in dry.arms:
        runs, rehearsal = dry.planned[arm] + (seeds if arm in sources else 0), dry.rehearse(arm)
        started = time.perf_counter()
        dry.worker.evaluator(arm).validated(dry.trials[arm].evaluated, SEED)
        steps, epochs = arm.steps or (None if arm.epochs else study.steps), arm.epochs or dry.epochs or 1
        validations = validation_count(steps or epochs)
        if study.eval_every:
            validations = math.ceil((steps or epochs * dry.trials[arm].steps_per_epoch) / study.eval_every)
        scoring = (time.perf_counter() - started) * (validations if protocol.strict else 1)
        seconds = math.ceil(runs / rehearsal.parallel) * rehearsal.seconds + runs * scoring
        if options.device == "cpu" and rehearsal.engine != "vmap":  # the pool's workers may be quicker
            seconds = min(
                seconds, PATIENCE_S + math.ceil(runs / options.cores) * (rehearsal.seconds + scoring)
            )
        rows.append((arm.name, rehearsal.engine, runs, seconds))
    rows += [(arm.name, scripts.ENGINE, runs, 0.0) for arm, runs in dry.planned.items() if arm.run]
    rows.append(("total", "", sum(row[2] for row in rows), sum(row[3] for row in rows)))
    cells = [
        (name, engine, str(runs), _duration(seconds) if seconds else "unknown")
        for name, engine, runs, seconds in rows
    ]
    table = new_table(["arm", "engine"], ["runs", "estimated time"], cells)
    caveats = {
        "a best lr on a grid's edge, or a near-tie between configs, adds runs": protocol.strict,
        f"this is for {dry.epochs} epochs; the budget doubles until the arms level off, "
        f"to {max(dry.worker.budgets, default=0):,} at most": bool(dry.worker.budgets),
        "an idea that is far ahead or behind adds runs of the baseline at other budgets": bool(study.width),
        f"--seeds auto may go on to {protocol.looks[-1]} seeds": len(protocol.looks) > 1,
        "the times are for this machine alone": options.ray is not None,
        "an arm with `run` was not called, so its time is left out": any(arm.run for arm in dry.planned),
    }
    for arm in protocol.given.arms:
        parts = inherited_by(arm, protocol.given.baseline)
        caveats[f"{arm.name} takes from the baseline: {', '.join(parts)}"] = bool(parts)
    notes = [plain_text(f"  note: {caveat}") for caveat, holds in caveats.items() if holds]
    title = plain_text(f"{study.name}: dry run, {study.protocol}", "bold")
    return Group("", title, table, *notes), *rows[-1][2:]


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
