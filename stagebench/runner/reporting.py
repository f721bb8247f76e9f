"""Hands a study's evidence to the report: per-seed values, sweeps, curves, costs and the signature."""

import platform
import time
from collections.abc import Iterable, Iterator
from statistics import fmean
from typing import Any

import torch

from stagebench.report.schema import MechanismSignature, SweepEntry
from stagebench.report.study_outcome import (
    ArmOutcome,
    Costs,
    Curves,
    ProtocolOutcome,
    RuntimeOutcome,
    StudyOutcome,
)
from stagebench.runner.blame import blame
from stagebench.runner.inheritance import erased_initialisation
from stagebench.runner.ledger import Ledger
from stagebench.runner.provenance import Provenance
from stagebench.runner.runs import Result, plain
from stagebench.runner.seeding import DataOf, seeded
from stagebench.runner.study_protocol import Evidence, Protocol, values_of
from stagebench.spec import Arm, Signature, StudySpec
from stagebench_kernels.resources import usable_cores

_SLOWEST_FIRST = ("eager", "vmap", "native")


def study_outcome(
    protocol: Protocol,
    evidence: Evidence,
    data: DataOf,
    provenance: Provenance,
    ledger: Ledger,
    math_check: dict[str, Any] | None,
) -> StudyOutcome:
    study, options = protocol.study, protocol.options
    seeds = range(len(evidence.compared[study.baseline.name]))

    def of_arm(arm: Arm) -> ArmOutcome:
        runs = [result for job, result in ledger.results.values() if job.candidate.arm == arm.name]
        return _arm_outcome(study, arm, evidence, runs)

    return StudyOutcome(
        name=study.name,
        track=study.track.name,
        model=study.model_name or study.baseline.name,
        metric=study.metric_name or (_name_of(study.metric) if study.metric else study.track.metric_name),
        rule=protocol.rule,
        protocol=ProtocolOutcome(
            name=study.protocol,
            seeds=list(seeds),
            tuning_seeds=list(evidence.tuning_seeds),
            epochs=study.epochs,
            batch_size=study.batch_size,
            auto_seeds=options.seeds == "auto",
            fixed_data=all(map(torch.equal, data(0).test, data(1).test)),
            settings=provenance.settings,
        ),
        baseline=of_arm(study.baseline),
        ideas=[of_arm(arm) for arm in study.ideas],
        controls=[of_arm(arm) for arm in protocol.controls],
        runtime=RuntimeOutcome(
            isa=", ".join(sorted({result.isa for _, result in ledger.results.values()})),
            threads=options.threads or usable_cores(),
            wall_s=time.perf_counter() - ledger.started,
            versions={**ledger.versions, "python": platform.python_version()},
            device=options.device,
            details={
                "runs": len(ledger.results),
                "runs_reused": len(ledger.reused),
                "reused_from": ledger.reused_from(),
                "ray": options.ray is not None,
            },
        ),
        how_to_run=provenance.how_to_run,
        math_check=math_check,
        constant_prediction=constant_prediction(study, data, seeds),
        limitations=" ".join([study.limitations, *doubts(protocol, evidence), *reuse_notes(ledger)]).strip(),
        source_files=provenance.files,
    )


def doubts(protocol: Protocol, evidence: Evidence) -> Iterator[str]:
    """What only the runner can know against the comparison, for the terminal and the report."""
    if protocol.split_by_luck(evidence.sweeps):
        yield (
            f"The arms were compared at different configs, which {len(evidence.tuning_seeds)} tuning seeds "
            f"could not tell apart, so some of their difference may be the configs'."
        )
    baseline = values_of(evidence.compared[protocol.study.baseline.name])
    for arm in (*protocol.study.ideas, *protocol.controls):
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


def checked_math(study: StudySpec) -> dict[str, Any] | None:
    if study.math_check is None:
        return None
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


def _arm_outcome(study: StudySpec, arm: Arm, evidence: Evidence, all_runs: list[Result]) -> ArmOutcome:
    sweep, compared = evidence.sweeps[arm.name], evidence.compared[arm.name]
    slowest = min(compared, key=lambda result: _SLOWEST_FIRST.index(result.engine))
    signature = None
    if study.signature is not None and arm in study.ideas:
        pairs = zip(evidence.compared[study.baseline.name], compared, strict=True)
        whole = [
            (a.measured, b.measured) for a, b in pairs if a.measured is not None and b.measured is not None
        ]
        signature = judged(study.signature, [a for a, _ in whole], [b for _, b in whole])
    return ArmOutcome(
        name=arm.name,
        best_cfg=dict(sweep.best.config),
        sweep=[SweepEntry.of(candidate.config, values_of(results)) for candidate, results in sweep.trials],
        per_seed=values_of(compared),
        engine=slowest.engine,
        engine_note=slowest.engine_note,
        costs=_costs(compared, all_runs),
        curves=Curves([r.train_curve for r in compared], [r.validation_curve for r in compared]),
        signature=signature,
        best_epochs=[result.best_epoch for result in compared] if study.protocol == "strict" else None,
    )


def _costs(compared: list[Result], all_runs: list[Result]) -> Costs:
    # A run that diverged stopped early, and would make its arm look cheap.
    finished = [result for result in compared if result.value is not None] or compared

    def mean(figure: str) -> float | None:
        counted = [value for result in finished if (value := result.costs.get(figure)) is not None]
        return fmean(counted) if counted else None

    figures = {
        name: mean(name) for name in ("parameters", "flops_per_step", "training_flops", "activation_bytes")
    }
    return Costs(**figures, wall_s=sum(result.costs.get("wall_s") or 0.0 for result in all_runs))


def _name_of(metric: Any) -> str:
    name = getattr(metric, "__name__", "")
    return name.replace("_", " ") if name.isidentifier() else "metric"
