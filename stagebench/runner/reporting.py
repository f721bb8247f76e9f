"""Hands a study's evidence to the report: per-seed values, sweeps, curves, costs and the signature."""

import functools
import platform
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean
from typing import Any

import torch

from stagebench.report import prose, schema
from stagebench.report.schema import MechanismSignature, Report, SweepEntry
from stagebench.report.tested_arms import COSTS, ArmOutcome, Arms
from stagebench.runner import scripts
from stagebench.runner.blame import blame
from stagebench.runner.inheritance import erased_initialisation, inherited_by
from stagebench.runner.ledger import Ledger
from stagebench.runner.provenance import Provenance
from stagebench.runner.runs import Result, plain
from stagebench.runner.seeding import DataOf
from stagebench.runner.study_protocol import Evidence, Protocol, values_of
from stagebench.spec import Arm, Signature, StudySpec
from stagebench.statistics import Pair, best_index
from stagebench.statistics.sequential import looks_taken
from stagebench.statistics.summary import complete
from stagebench.training.interface import seeded

_SLOWEST_FIRST = (scripts.ENGINE, "eager", "vmap", "native")
_MOST_CRASHES_NAMED = 5


def study_report(
    protocol: Protocol,
    evidence: Evidence,
    data: DataOf,
    provenance: Provenance,
    ledger: Ledger,
    math_check: dict[str, Any],
    wall_s: float = 0.0,
) -> tuple[Report, Arms]:
    study, options = protocol.study, protocol.options
    outcome = functools.partial(_arm_outcome, protocol, evidence, ledger)
    arms = Arms(outcome(study.baseline), [*map(outcome, study.ideas)], [*map(outcome, protocol.controls)])
    seeds, staged = list(range(arms.baseline.n)), options.seeds == "auto"
    pairs = [Pair(arms.baseline.per_seed, arm.per_seed) for arm in arms.ideas]
    pairs += [Pair(arm.per_seed, arms.ideas[0].per_seed) for arm in arms.controls]
    given = {arm.name: arm for arm in protocol.given.arms}
    inherits = {key: inherited_by(given[arm.name], protocol.given) for key, arm in arms.by_key().items()}
    budgets = {arm.name: arm.epochs for arm in study.arms if arm.epochs}
    trains = any(arm.run is None for arm in study.arms)
    fixed_data = trains and all(map(torch.equal, data(0).test, data(1).test))
    bench = arms.compared(
        pairs,
        protocol.rule,
        schema.Protocol(
            name=study.protocol,  # type: ignore[arg-type]
            seeds=seeds,
            tuning_seeds=list(evidence.tuning_seeds),
            epochs=study.epochs if trains else None,
            batch_size=study.batch_size if trains else None,
            precision=options.precision if trains else None,
            eval_every=study.eval_every,
            arm_epochs={key: budgets[arm.name] for key, arm in arms.by_key().items() if arm.name in budgets},
            inherits={key: parts for key, parts in inherits.items() if parts},
            grids={key: arm.grid for key, arm in arms.by_key().items()},
            settings=provenance.settings.get(study.name, {}),
            stopping_rule=prose.STOPPING_RULE if staged else "",
            looks=looks_taken(pairs[: len(arms.ideas)], protocol.rule) if staged else [],
            noise="seeds" if fixed_data or not trains else "seeds and their data",
        ),
        study=study.name,
        track=study.track.name,
        model=study.model_name or evidence.compared[study.baseline.name][0].model or study.baseline.name,
        metric=study.metric_name or (_name_of(study.metric) if study.metric else study.track.metric_name),
        math_check=math_check,
        constant_prediction=constant_prediction(study, data, seeds),
        runtime=arms.runtime(
            isa=", ".join(sorted({result.isa for _, result in ledger.results.values()} - {""})) or None,
            device=options.device,
            threads=options.cores,
            wall_s=wall_s,
            versions={**ledger.versions, "python": platform.python_version()},
            runs=len(ledger.results),
            runs_reused=len(ledger.reused),
            reused_from=ledger.reused_from(),
            ray=options.ray is not None,
        ),
    )
    limits = " ".join(
        [study.limitations, *doubts(protocol, evidence), *_crashes(ledger), *reuse_notes(ledger)]
    ).strip()
    return prose.build_report(bench, provenance.how_to_run, provenance.files, limits), arms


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


def _crashes(ledger: Ledger) -> Iterator[str]:
    crashed = sorted((job.key, job, result) for job, result in ledger.results.values() if result.crash)
    for _, job, result in crashed[:_MOST_CRASHES_NAMED]:
        yield f"The run with {job} counts as diverged: {str(result.crash).rstrip('.')}."
    if crashed[_MOST_CRASHES_NAMED:]:
        yield f"So do {len(crashed) - _MOST_CRASHES_NAMED} more."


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


def _arm_outcome(protocol: Protocol, evidence: Evidence, ledger: Ledger, arm: Arm) -> ArmOutcome:
    study, options = protocol.study, protocol.options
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
    further = dict.fromkeys(name for result in compared for name in result.metrics)
    return ArmOutcome.of(
        values_of(compared),
        name=arm.name,
        best_cfg=sweep.best.config,
        best_epochs=[result.best_epoch for result in compared] if protocol.strict and not arm.run else [],
        sweep=[SweepEntry.of(candidate.config, values_of(results)) for candidate, results in sweep.trials],
        mechanism_signature=signature,
        engine=slowest.engine,
        engine_note=slowest.engine_note,
        costs={cost: fmean(figures) if figures else None for cost, figures in counted.items()},
        wall_s=ledger.seconds_of(arm.name, None if options.ray else options.cores),
        metrics={name: schema.Scores.figures([r.metrics.get(name) for r in compared]) for name in further},
        curve=_curve(compared, evidence.compared[study.baseline.name], study.prefers_higher),
        validation_epochs=[[step / (r.epoch_steps or 1) for step in r.validation_steps] for r in compared],
        train_curves=[result.train_curve for result in compared],
        validation_curves=[result.validation_curve for result in compared],
    )


def _mean_curve(results: Sequence[Result]) -> tuple[Result, list[float]] | None:
    """With one of its runs. None unless the finished runs were validated at the same steps."""
    runs = [result for result in results if result.value is not None and result.validation_steps]
    if not runs or any(run.validation_steps != runs[0].validation_steps for run in runs):
        return None
    points = zip(*(run.validation_curve for run in runs), strict=True)
    means = complete(sum(value / len(runs) for value in values) for values in points)
    return (runs[0], means) if means else None


def _curve(results: Sequence[Result], baseline: Sequence[Result], higher: bool) -> schema.Curve | None:
    own, theirs = _mean_curve(results), _mean_curve(baseline)
    if own is None:
        return None
    (run, means), reached = own, None
    if theirs is not None:
        target = theirs[1][best_index(theirs[1], higher)]
        points = zip(run.validation_steps, means, strict=True)
        reached = next((step for step, mean in points if best_index([mean, target], higher) == 0), None)
    return schema.Curve(
        steps=run.validation_steps,
        epoch_steps=run.epoch_steps or 1,
        validation=means,
        steps_to_target=reached,
    )


def _name_of(metric: Any) -> str:
    name = getattr(metric, "__name__", "")
    return name.replace("_", " ") if name.isidentifier() else "metric"
