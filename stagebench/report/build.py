"""Turns a study's outcome into its report."""

from typing import Any

from stagebench.findings import BENCH_VERSION, audit_report
from stagebench.statistics import compare_family, mean_of, rule_at_look
from stagebench.statistics.sequential import looks_taken
from stagebench.statistics.summary import finite_or_none, std_of
from stagebench.statistics.verdicts import DIRECTIONS, headline_fields

from . import prose, schema
from .study_outcome import ArmOutcome, StudyOutcome

FILES = ("report.json", "bench_report.json", "report.html")


def build_report(outcome: StudyOutcome) -> schema.Report:
    """Compares the arms, applies the audit's checks to the result, and words the verdict."""
    bench = _bench_report(outcome)
    warnings = [schema.ReportWarning(code=f.code, message=f.message) for f in audit_report(bench.to_dict())]
    bench = bench.model_copy(update={"warnings": warnings})
    signature = bench.mechanism_signature
    return schema.Report(
        **headline_fields(bench.comparison.verdict, signature is not None and signature.confirmed),
        confidence=max(1, 10 - len({warning.code for warning in warnings})),
        verdict=prose.verdict(bench),
        metrics=prose.metrics(bench),
        how_to_run=outcome.how_to_run,
        files=[*outcome.source_files, *FILES],
        limitations=prose.limitations(bench, outcome.protocol.fixed_data, outcome.limitations),
        system_judged=True,
        bench_report=bench,
    )


def arms_by_key(outcome: StudyOutcome) -> dict[str, ArmOutcome]:
    """Every arm, under the key that it has in `runtime` and `protocol.grids`."""
    return {
        "baseline": outcome.baseline,
        "idea": outcome.ideas[0],
        **{f"idea:{arm.name}": arm for arm in outcome.ideas[1:]},
        **{f"control:{arm.name}": arm for arm in outcome.controls},
    }


def _bench_report(outcome: StudyOutcome) -> schema.BenchReport:
    baseline, (idea, *others) = outcome.baseline, outcome.ideas
    n = len(baseline.per_seed)
    rule = rule_at_look(outcome.rule, n) if outcome.protocol.auto_seeds else outcome.rule
    first, *rest = compare_family([(baseline.per_seed, arm.per_seed) for arm in outcome.ideas], rule)
    of_controls = compare_family([(arm.per_seed, idea.per_seed) for arm in outcome.controls], outcome.rule)
    return schema.BenchReport(
        bench_version=BENCH_VERSION,
        study=outcome.name,
        track=outcome.track,
        model=outcome.model,
        metric=outcome.metric,
        metric_direction=DIRECTIONS[rule.higher_is_better],  # type: ignore[arg-type]
        n_seeds=n,
        baseline=schema.Baseline(
            name=baseline.name, best_cfg=baseline.best_cfg, sweep=baseline.sweep, full=_results(baseline)
        ),
        idea=_idea(idea),
        idea_sweep=idea.sweep,
        comparison=first,
        mechanism_signature=idea.signature,
        math_check=outcome.math_check or {},
        constant_prediction=outcome.constant_prediction,
        protocol=_protocol(outcome),
        other_ideas=[
            schema.OtherIdea(
                **vars(_idea(arm)), sweep=arm.sweep, comparison=c, mechanism_signature=arm.signature
            )
            for arm, c in zip(others, rest, strict=True)
        ],
        controls=[
            schema.Control(**vars(_idea(arm)), sweep=arm.sweep, comparison=c)
            for arm, c in zip(outcome.controls, of_controls, strict=True)
        ],
        warnings=[],
        runtime=_runtime(outcome),
    )


def _results(arm: ArmOutcome) -> schema.Results:
    values = [finite_or_none(value) for value in arm.per_seed]
    return schema.Results(
        mean=mean_of(values),
        std=std_of(values),
        per_seed=values,
        n=len(values),
        best_epochs=arm.best_epochs or [],
    )


def _idea(arm: ArmOutcome) -> schema.Idea:
    return schema.Idea(name=arm.name, best_cfg=arm.best_cfg, **vars(_results(arm)))


def _protocol(outcome: StudyOutcome) -> schema.Protocol:
    protocol, ideas = outcome.protocol, [arm.per_seed for arm in outcome.ideas]
    return schema.Protocol(
        **vars(protocol),  # it takes the fields that it has
        grids={key: _grid(arm) for key, arm in arms_by_key(outcome).items()},
        stopping_rule=prose.stopping_rule(protocol.name) if protocol.auto_seeds else "",
        looks=looks_taken(outcome.baseline.per_seed, ideas, outcome.rule) if protocol.auto_seeds else [],
    )


def _grid(arm: ArmOutcome) -> dict[str, list[Any]]:
    grid: dict[str, list[Any]] = {}
    for trial in arm.sweep:
        for key, value in trial.cfg.items():
            if value not in grid.setdefault(key, []):
                grid[key].append(value)
    return grid


def _runtime(outcome: StudyOutcome) -> schema.Runtime:
    facts, arms = dict(vars(outcome.runtime)), arms_by_key(outcome)
    facts |= facts.pop("details")

    def per_arm(cost: str) -> dict[str, float | None]:
        counts = {key: finite_or_none(getattr(arm.costs, cost)) for key, arm in arms.items()}
        return {key: int(n) if n is not None and n.is_integer() else n for key, n in counts.items()}

    return schema.Runtime(
        **facts,
        engine={key: arm.engine for key, arm in arms.items()},
        engine_notes={key: arm.engine_note for key, arm in arms.items() if arm.engine_note},
        parameters=per_arm("parameters"),
        flops_per_step=per_arm("flops_per_step"),
        training_flops=per_arm("training_flops"),
        activation_bytes=per_arm("activation_bytes"),
        arm_wall_s=per_arm("wall_s"),
    )
