"""Hands a study's evidence to the report: per-seed values, sweeps, curves, costs and the signature."""

import functools
import platform
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from stagebench.grids import ranges_in
from stagebench.report import prose, schema
from stagebench.report.schema import MechanismSignature, Report, SweepEntry
from stagebench.report.tested_arms import COSTS, ArmOutcome, Arms
from stagebench.runner import blocks, rungs, scripts
from stagebench.runner.blame import blame
from stagebench.runner.inheritance import inherited_by
from stagebench.runner.ledger import Ledger
from stagebench.runner.provenance import Provenance
from stagebench.runner.runs import Result, plain, values_of
from stagebench.runner.study_protocol import Evidence, Protocol
from stagebench.spec import Arm, Signature, StudySpec
from stagebench.statistics import best_index
from stagebench.statistics.sequential import looks_taken
from stagebench.statistics.summary import complete
from stagebench.training.interface import seeded

_SLOWEST_FIRST = (scripts.ENGINE, "eager", "vmap", "native")
_MOST_CRASHES_NAMED = 5


def study_report(
    protocol: Protocol,
    evidence: Evidence,
    provenance: Provenance,
    ledger: Ledger,
    math_check: dict[str, Any],
    wall_s: float = 0.0,
    first_seed: int = 0,
) -> tuple[Report, Arms]:
    study, options = protocol.study, protocol.options
    outcome = functools.partial(_arm_outcome, protocol, evidence, ledger)
    arms = Arms(outcome(study.baseline), [*map(outcome, study.ideas)], [*map(outcome, protocol.controls)])
    bench = arms.compared(
        evidence.pairs,
        protocol.rule,
        _followed(protocol, evidence, arms, provenance, first_seed),
        [_budget(arm, results) for arm, results in evidence.budgets.items()],
        study=study.name,
        track=study.track.name,
        model=study.model_name or evidence.compared[study.baseline.name][0].model or study.baseline.name,
        metric=study.metric_name or (_name_of(study.metric) if study.metric else study.track.metric_name),
        math_check=math_check,
        constant_prediction=protocol.constant_prediction(arms.baseline.n),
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
    limits = " ".join([study.limitations, *_crashes(ledger), *reuse_notes(ledger)]).strip()
    return prose.build_report(bench, provenance.how_to_run, provenance.files, limits), arms


def _followed(
    protocol: Protocol, evidence: Evidence, arms: Arms, provenance: Provenance, first_seed: int
) -> schema.Protocol:
    study, options, found = protocol.study, protocol.options, evidence.found
    given, completed = ({arm.name: arm for arm in each.arms} for each in (protocol.given, study))
    inherits = {
        key: inherited_by(given[arm.name], protocol.given.baseline) for key, arm in arms.by_key().items()
    }
    by_key = {key: completed[arm.name] for key, arm in arms.by_key().items()}
    trains, staged = any(arm.run is None for arm in study.arms), options.seeds == "auto"
    spaces = protocol.spaces
    return schema.Protocol(
        name=study.protocol,  # type: ignore[arg-type]
        seeds=list(range(first_seed, first_seed + arms.baseline.n)),
        tuning_seeds=list(evidence.tuning_seeds),
        epochs=(found.epochs if found else study.epochs) if trains else None,
        width=study.width,
        steps=study.steps if trains else None,
        budgets_tried=found.tried if found else [],
        select=protocol.worker.scoring.select if trains else None,
        noise=_noise(protocol, evidence),
        batch_size=study.batch_size if trains else None,
        precision=options.precision if trains else None,
        eval_every=study.eval_every,
        arm_epochs={key: arm.epochs for key, arm in by_key.items() if arm.epochs},
        arm_steps={key: arm.steps for key, arm in by_key.items() if arm.steps},
        inherits={key: parts for key, parts in inherits.items() if parts},
        grids={key: arm.grid for key, arm in arms.by_key().items()},
        ranges={key: each for key, arm in by_key.items() if (each := ranges_in(spaces[arm.name].grid))},
        settings=provenance.settings.get(study.name, {}),
        stopping_rule=prose.STOPPING_RULE if staged else "",
        looks=looks_taken(evidence.pairs[: len(study.ideas)], protocol.rule) if staged else [],
    )


def _budget(arm: Arm, results: Sequence[Result]) -> schema.Budget:
    leave_outs = [result.leave_outs for result in results]
    return schema.Budget(
        **schema.Scores.figures(values_of(results)),
        steps=arm.steps or 0,
        training_flops=rungs.flops_of(results),
        leave_outs=leave_outs if any(leave_outs) else [],
    )


def _noise(protocol: Protocol, evidence: Evidence) -> schema.Covered:
    """What the test covers. An arm that diverged on every seed has no say in that."""
    worker, arms = protocol.worker, protocol.main_arms
    finished = [[r for r in evidence.compared[arm.name] if r.value is not None] for arm in arms]
    if worker.scoring.blocks and all(any(result.leave_outs for result in runs) for runs in finished if runs):
        return "seeds and test rows"
    on_track = protocol.study.has_track and all(
        arm.run is None or scripts.wants_data(arm.run) for arm in arms
    )
    return "seeds and their data" if on_track and blocks.has_own_test(worker.data) else "seeds"


def _crashes(ledger: Ledger) -> Iterator[str]:
    crashed = sorted((job.key, job, result) for job, result in ledger.results.values() if result.crash)
    for _, job, result in crashed[:_MOST_CRASHES_NAMED]:
        yield f"The run with {job} counts as diverged: {str(result.crash).rstrip('.')}."
    if crashed[_MOST_CRASHES_NAMED:]:
        yield f"So do {len(crashed) - _MOST_CRASHES_NAMED} more."


def reuse_notes(ledger: Ledger) -> Iterator[str]:
    for group in ledger.reused_from():
        versions = ", ".join(f"{name} {version}" for name, version in group["versions"].items())
        trained = f"trained with other versions ({versions}) and " * bool(versions)
        trust = " on trust, although one that was trained again gave another result" * group["trusted"]
        yield (
            f"{group['runs']} of the {len(ledger.results)} runs were {trained}reused{trust}. "
            f"A fresh start may give other figures."
        )


def checked_math(study: StudySpec) -> dict[str, Any]:
    if study.math_check is None:
        return {}
    with blame("the math check", study.math_check), seeded(0, "math check"):
        return plain(study.math_check(), "what it returns")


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
    selects_best = protocol.worker.scoring.select == "best"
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
    if not arm.run:  # runs of an earlier release lack a classifier's accuracy
        further = {name: None for name in further if all(name in result.metrics for result in finished)}
    leave_outs = [result.leave_outs for result in compared]
    return ArmOutcome.of(
        values_of(compared),
        name=arm.name,
        best_cfg=sweep.best.config,
        best_epochs=[result.best_epoch for result in compared] if selects_best and not arm.run else [],
        leave_outs=leave_outs if any(leave_outs) else [],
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
