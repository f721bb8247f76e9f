"""`--dry-run`: each arm's engine, its number of runs, and an estimate of the time."""

import math
import time
from dataclasses import dataclass

from stagebench.runner.arms import source_of
from stagebench.runner.data import data_of
from stagebench.runner.grids import first_config
from stagebench.runner.options import Options
from stagebench.runner.preflight import SEED, check_study
from stagebench.runner.protocol import Protocol
from stagebench.runner.terminal import Display
from stagebench.runner.trainer import StudyTrainer
from stagebench.study import Study
from stagebench.training.jobs import rehearse
from stagebench.training.recipe import Job


@dataclass(frozen=True)
class ArmPlan:
    name: str
    engine: str
    runs: int
    seconds: float


@dataclass(frozen=True)
class Plan:
    study: str
    protocol: str
    arms: list[ArmPlan]
    caveats: list[str]


def plan_study(study: Study, options: Options) -> Plan:
    protocol = Protocol.of(study, options)
    study = protocol.study
    trainer = StudyTrainer(study, options, data_of(study.track), Display(study.name).say)
    planned = protocol.planned_runs()
    trials = check_study(trainer, list(planned))
    sources = {source_of(study, arm) for arm in planned}
    seeds = len({*protocol.first_tuning_seeds, *range(protocol.looks[0])})
    arms = []
    for arm in (arm for arm in study.arms if arm in planned):
        runs = planned[arm] + (seeds if arm in sources else 0)
        source = source_of(study, arm)
        with trainer.blame(arm):
            recipe = trainer.recipe(arm, {SEED: trials[source.name]} if source else None)
            rehearsal = rehearse(recipe, Job(first_config(study, arm), SEED), **trainer.engine_options(arm))
        started = time.perf_counter()
        trainer.evaluator(arm).metric(trials[arm.name].evaluated, SEED, "validation")
        scoring = (time.perf_counter() - started) * (study.epochs if protocol.strict else 1)
        seconds = math.ceil(runs / rehearsal.parallel) * rehearsal.seconds + runs * scoring
        arms.append(ArmPlan(arm.name, rehearsal.engine, runs, seconds))
    caveats = {
        "a best lr on a grid's edge, or a near-tie between configs, adds runs": protocol.strict,
        f"--seeds auto may go on to {protocol.looks[-1]} seeds": len(protocol.looks) > 1,
        "the times are for this machine alone": options.ray is not None,
    }
    return Plan(study.name, study.protocol, arms, [caveat for caveat, holds in caveats.items() if holds])
