"""Hands a study's evidence to the report: per-seed values, sweeps, curves, costs and the signature."""

import functools
import platform
import time
from collections.abc import Iterable, Iterator
from statistics import fmean
from typing import Any

import torch

from stagebench.report import prose, schema
from stagebench.report.schema import MechanismSignature, Report, SweepEntry
from stagebench.report.tested_arms import COSTS, ArmOutcome, Arms
from stagebench.runner.blame import blame
from stagebench.runner.inheritance import erased_initialisation
from stagebench.runner.ledger import Ledger
from stagebench.runner.provenance import Provenance
from stagebench.runner.runs import plain
from stagebench.runner.seeding import DataOf
from stagebench.runner.study_protocol import Evidence, Protocol, values_of
from stagebench.spec import Arm, Signature, StudySpec
from stagebench.statistics.sequential import looks_taken
from stagebench.training.interface import seeded
from stagebench_kernels.resources import usable_cores

_SLOWEST_FIRST = ("eager", "vmap", "native")


def study_report(
    protocol: Protocol,
    evidence: Evidence,
    data: DataOf,
    provenance: Provenance,
    ledger: Ledger,
    math_check: dict[str, Any],
) -> tuple[Report, Arms]:
    study, options = protocol.study, protocol.options
    outcome = functools.partial(_arm_outcome, study, evidence, ledger)
    arms = Arms(outcome(study.baseline), [*map(outcome, study.ideas)], [*map(outcome, protocol.controls)])
    seeds, staged = list(range(arms.baseline.n)), options.seeds == "auto"
    ideas = [arm.per_seed for arm in arms.ideas]
    bench = arms.compared(
        protocol.rule,
        schema.Protocol(
            name=study.protocol,  # type: ignore[arg-type]
            seeds=seeds,
            tuning_seeds=list(evidence.tuning_seeds),
            epochs=study.epochs,
            batch_size=study.batch_size,
            grids={key: arm.grid for key, arm in arms.by_key().items()},
            settings=provenance.settings,
            stopping_rule=prose.stopping_rule(study.protocol) if staged else "",
            looks=looks_taken(arms.baseline.per_seed, ideas, protocol.rule) if staged else [],
        ),
        study=study.name,
        track=study.track.name,
        model=study.model_name or study.baseline.name,
        metric=study.metric_name or (_name_of(study.metric) if study.metric else study.track.metric_name),
        math_check=math_check,
        constant_prediction=constant_prediction(study, data, seeds),
        runtime=arms.runtime(
            isa=", ".join(sorted({result.isa for _, result in ledger.results.values()})),
            device=options.device,
            threads=options.threads or usable_cores(),
            wall_s=time.perf_counter() - ledger.started,
            versions={**ledger.versions, "python": platform.python_version()},
            runs=len(ledger.results),
            runs_reused=len(ledger.reused),
            reused_from=ledger.reused_from(),
            ray=options.ray is not None,
        ),
    )
    fixed_data = all(map(torch.equal, data(0).test, data(1).test))
    limits = " ".join([study.limitations, *doubts(protocol, evidence), *reuse_notes(ledger)]).strip()
    return prose.build_report(bench, provenance.how_to_run, provenance.files, fixed_data, limits), arms


def doubts(protocol: Protocol, evidence: Evidence) -> Iterator[str]:
    """What only the runner can know against the comparison, for the terminal and the report."""
    if protocol.split_by_luck(evidence.sweeps):
        yield (
            f"The arms were compared at different configs, which {len(evidence.tuning_seeds)} tuning seeds "
            f"could not tell apart, so some of their difference may be the configs'."
        )
    baseline = values_of(evidence.compared[protocol.study.baseline.name])
    for arm in (*protocol.given.ideas, *(protocol.given.controls if protocol.controls else ())):
        results = evidence.compared[arm.name]
        if any(result.erased_init for result in results):
            yield erased_initialisation(arm.name)
        elif arm.copy_init and arm.model and None not in baseline and values_of(results) == baseline:
            yield (
                f"Arm {arm.name!r} started from the baseline's initial values and gave its very results. "
                f"If it is about initialisation, give it copy_init=False."
            )


def reuse_notes(ledger: Ledger) -> Iterator[str]:
    for group in ledger.reused_from():
        versions = ", ".join(f"{name} {version}" for name, version in group["versions"].items())
        trust = ", on trust that the study's code and data are the same" * group["trusted"]
        yield (
            f"{group['runs']} of the {len(ledger.results)} runs were trained with other versions "
            f"({versions}) and reused{trust}. A fresh start may give other figures."
        )


def checked_math(study: StudySpec) -> dict[str, Any]:
    if study.math_check is None:
        return {}
    with blame("the math check", study.math_check), seeded(0, "math check"):
        return plain(study.math_check(), "what it returns")


def constant_prediction(study: StudySpec, data: DataOf, seeds: Iterable[int]) -> float | None:
    constant = study.track.constant
    if constant is None or study.metric is not None:  # the track's figure is in the track's metric
        return None
    with blame(f"the constant prediction of track {study.track.name!r}", constant):
        return fmean(float(constant(data(seed))) for seed in seeds)


def judged(signature: Signature, baseline: list[Any], idea: list[Any]) -> MechanismSignature:
    if not idea:
        return MechanismSignature(prediction=signature.prediction, observed={}, confirmed=False)
    with blame("the signature's judge", signature.judge), seeded(0, "judge"):
        answer = signature.judge(baseline, idea)
        if not isinstance(answer, tuple) or len(answer) != 2:
            raise TypeError(
                "it must return a pair: a dict of figures, and whether they confirm the prediction"
            )
        observed, confirmed = plain(answer[0], "its figures"), bool(answer[1])
    return MechanismSignature(prediction=signature.prediction, observed=observed, confirmed=confirmed)


def _arm_outcome(study: StudySpec, evidence: Evidence, ledger: Ledger, arm: Arm) -> ArmOutcome:
    sweep, compared = evidence.sweeps[arm.name], evidence.compared[arm.name]
    slowest = min(compared, key=lambda result: _SLOWEST_FIRST.index(result.engine))
    signature = None
    if study.signature is not None and arm in study.ideas:
        pairs = zip(evidence.compared[study.baseline.name], compared, strict=True)
        whole = [(a.measured, b.measured) for a, b in pairs if None not in (a.measured, b.measured)]
        signature = judged(study.signature, [a for a, _ in whole], [b for _, b in whole])
    # A run that diverged stopped early, and would make its arm look cheap.
    finished = [result for result in compared if result.value is not None] or compared
    counted = {cost: [n for r in finished if (n := r.costs.get(cost)) is not None] for cost in COSTS}
    every_run = [result for job, result in ledger.results.values() if job.candidate.arm == arm.name]
    return ArmOutcome.of(
        values_of(compared),
        name=arm.name,
        best_cfg=sweep.best.config,
        best_epochs=[result.best_epoch for result in compared] if study.protocol == "strict" else [],
        sweep=[SweepEntry.of(candidate.config, values_of(results)) for candidate, results in sweep.trials],
        mechanism_signature=signature,
        engine=slowest.engine,
        engine_note=slowest.engine_note,
        costs={cost: fmean(figures) if figures else None for cost, figures in counted.items()},
        wall_s=sum(result.costs.get("wall_s") or 0.0 for result in every_run),
        train_curves=[result.train_curve for result in compared],
        validation_curves=[result.validation_curve for result in compared],
    )


def _name_of(metric: Any) -> str:
    name = getattr(metric, "__name__", "")
    return name.replace("_", " ") if name.isidentifier() else "metric"
