"""`--dry-run`: each arm's engine, its number of runs, and an estimate of the time."""

import math
import time

from rich.console import Group, RenderableType

from stagebench.options import Options
from stagebench.runner.grids import first_config
from stagebench.runner.inheritance import source_of
from stagebench.runner.preflight import SEED, check_study
from stagebench.runner.printout import new_table, plain_text
from stagebench.runner.progress import Display
from stagebench.runner.study_protocol import Protocol
from stagebench.runner.worker import Worker
from stagebench.spec import StudySpec
from stagebench.training.jobs import rehearse
from stagebench.training.recipe import Job


def plan_table(study: StudySpec, options: Options) -> RenderableType:
    protocol = Protocol.of(study, options)
    study = protocol.study
    worker = Worker(study, options, Display(study.name).say)
    planned = protocol.planned_runs()
    trials = check_study(worker, list(planned))
    sources = {source_of(study, arm) for arm in planned}
    seeds = len({*protocol.first_tuning_seeds, *range(protocol.looks[0])})
    rows = []
    for arm in (arm for arm in study.arms if arm in planned):
        runs = planned[arm] + (seeds if arm in sources else 0)
        source = source_of(study, arm)
        with worker.blame(arm):
            recipe = worker.recipe(arm, {SEED: trials[source.name]} if source else None)
            rehearsal = rehearse(recipe, Job(first_config(study, arm), SEED), **worker.engine_options(arm))
        started = time.perf_counter()
        worker.evaluator(arm).metric(trials[arm.name].evaluated, SEED, "validation")
        scoring = (time.perf_counter() - started) * (study.epochs if protocol.strict else 1)
        seconds = math.ceil(runs / rehearsal.parallel) * rehearsal.seconds + runs * scoring
        rows.append((arm.name, rehearsal.engine, runs, seconds))
    rows.append(("total", "", sum(row[2] for row in rows), sum(row[3] for row in rows)))
    table = new_table(["arm", "engine"], ["runs", "estimated time"])
    for name, engine, runs, seconds in rows:
        table.add_row(*map(plain_text, (name, engine, str(runs), _duration(seconds))))
    caveats = {
        "a best lr on a grid's edge, or a near-tie between configs, adds runs": protocol.strict,
        f"--seeds auto may go on to {protocol.looks[-1]} seeds": len(protocol.looks) > 1,
        "the times are for this machine alone": options.ray is not None,
    }
    notes = [plain_text(f"  note: {caveat}") for caveat, holds in caveats.items() if holds]
    return Group("", plain_text(f"{study.name}: dry run, {study.protocol}", "bold"), table, *notes)


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
