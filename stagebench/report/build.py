"""Turns a study's outcome into its report."""

import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from stagebench.findings import BENCH_VERSION, audit_report
from stagebench.statistics import compare_family, mean_of, rule_at_look
from stagebench.statistics.sequential import looks_taken
from stagebench.statistics.summary import finite_or_none, std_of
from stagebench.statistics.verdicts import DIRECTIONS, headline_fields

from . import prose
from .outcome import ArmOutcome, StudyOutcome
from .schema import BenchReport, Report

FILES = ("report.json", "bench_report.json", "report.html")


def build_report(outcome: StudyOutcome) -> Report:
    """Compares the arms, applies the audit's checks to the result, and words the verdict."""
    figures = _plain(_bench_report(outcome))
    warnings = [{"code": finding.code, "message": finding.message} for finding in audit_report(figures)]
    bench = BenchReport.model_validate({**figures, "warnings": warnings})
    signature = bench.mechanism_signature
    return Report(
        **headline_fields(bench.comparison.verdict, signature is not None and signature.confirmed),
        confidence=max(1, 10 - len({warning.code for warning in bench.warnings})),
        verdict=prose.verdict(bench),
        metrics=prose.metrics(bench),
        how_to_run=_plain(outcome.how_to_run),
        files=_plain([*outcome.source_files, *FILES]),
        limitations=_plain(prose.limitations(bench, outcome.protocol.fixed_data, outcome.limitations)),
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


def _bench_report(outcome: StudyOutcome) -> dict[str, Any]:
    baseline, (idea, *others) = outcome.baseline, outcome.ideas
    n = len(baseline.per_seed)
    rule = rule_at_look(outcome.rule, n) if outcome.protocol.auto_seeds else outcome.rule
    first, *rest = compare_family([(baseline.per_seed, arm.per_seed) for arm in outcome.ideas], rule)
    against_controls = compare_family(
        [(arm.per_seed, idea.per_seed) for arm in outcome.controls], outcome.rule
    )
    optional = {
        "math_check": outcome.math_check,
        "other_ideas": [
            {**_compared_arm(arm), "comparison": asdict(c), "mechanism_signature": _signature(arm)}
            for arm, c in zip(others, rest, strict=True)
        ],
        "controls": [
            {**_compared_arm(arm), "comparison": asdict(c)}
            for arm, c in zip(outcome.controls, against_controls, strict=True)
        ],
    }
    return {
        "bench_version": BENCH_VERSION,
        "study": outcome.name,
        "track": outcome.track,
        "model": outcome.model,
        "metric": outcome.metric,
        "metric_direction": DIRECTIONS[rule.higher_is_better],
        "n_seeds": n,
        "baseline": {**_choice(baseline), "sweep": _sweep(baseline), "full": _results(baseline)},
        "idea": {**_choice(idea), **_results(idea)},
        "idea_sweep": _sweep(idea),
        "comparison": asdict(first),
        "mechanism_signature": _signature(idea),
        "constant_prediction": outcome.constant_prediction,
        "protocol": _protocol(outcome),
        "runtime": _runtime(outcome),
        **{key: part for key, part in optional.items() if part},
    }


def _choice(arm: ArmOutcome) -> dict[str, Any]:
    return {"name": arm.name, "best_cfg": arm.best_cfg}


def _results(arm: ArmOutcome) -> dict[str, Any]:
    values = [finite_or_none(value) for value in arm.per_seed]
    results = {"mean": mean_of(values), "std": std_of(values), "per_seed": values, "n": len(values)}
    return results if arm.best_epochs is None else {**results, "best_epochs": list(arm.best_epochs)}


def _sweep(arm: ArmOutcome) -> list[dict[str, Any]]:
    return [{"cfg": t.cfg, "mean": mean_of(t.per_seed), "per_seed": list(t.per_seed)} for t in arm.sweep]


def _compared_arm(arm: ArmOutcome) -> dict[str, Any]:
    return {**_choice(arm), **_results(arm), "sweep": _sweep(arm)}


def _signature(arm: ArmOutcome) -> dict[str, Any] | None:
    return None if arm.signature is None else vars(arm.signature)


def _protocol(outcome: StudyOutcome) -> dict[str, Any]:
    protocol = outcome.protocol
    described = {
        "name": protocol.name,
        "seeds": list(protocol.seeds),
        "tuning_seeds": list(protocol.tuning_seeds),
        "epochs": protocol.epochs,
        "batch_size": protocol.batch_size,
        "grids": {key: _grid(arm) for key, arm in arms_by_key(outcome).items()},
        "settings": protocol.settings,
    }
    if not protocol.auto_seeds:
        return described
    looks = looks_taken(outcome.baseline.per_seed, [arm.per_seed for arm in outcome.ideas], outcome.rule)
    stopping_rule = prose.stopping_rule(protocol.name)
    return {**described, "stopping_rule": stopping_rule, "looks": [asdict(look) for look in looks]}


def _grid(arm: ArmOutcome) -> dict[str, list[Any]]:
    grid: dict[str, list[Any]] = {}
    for trial in arm.sweep:
        for key, value in trial.cfg.items():
            if value not in grid.setdefault(key, []):
                grid[key].append(value)
    return grid


def _runtime(outcome: StudyOutcome) -> dict[str, Any]:
    runtime, arms = outcome.runtime, arms_by_key(outcome)

    def per_arm(cost: str) -> dict[str, float | None]:
        counts = {key: finite_or_none(getattr(arm.costs, cost)) for key, arm in arms.items()}
        return {key: int(n) if n is not None and n.is_integer() else n for key, n in counts.items()}

    return {
        **runtime.details,
        "engine": {key: arm.engine for key, arm in arms.items()},
        "engine_notes": {key: arm.engine_note for key, arm in arms.items() if arm.engine_note},
        "isa": runtime.isa,
        "device": runtime.device,
        "threads": runtime.threads,
        "wall_s": runtime.wall_s,
        "versions": runtime.versions,
        "parameters": per_arm("parameters"),
        "flops_per_step": per_arm("flops_per_step"),
        "training_flops": per_arm("training_flops"),
        "activation_bytes": per_arm("activation_bytes"),
        "arm_wall_s": per_arm("wall_s"),
    }


def _plain(value: Any) -> Any:
    """What strict JSON can hold, so that no figure a study returns can cost it its report."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {_plain(str(key)): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, int):
        return value
    # A file name that is not UTF-8 reaches Python with lone surrogates, which no file can hold.
    return str(getattr(value, "__name__", value)).encode(errors="backslashreplace").decode()
