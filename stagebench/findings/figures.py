"""Recomputes every figure and verdict that the per-seed values determine."""

import math
from dataclasses import dataclass, replace
from typing import Any

from stagebench.statistics import LOOKS, Comparison, Pair, Rule, compare_family, mean_of
from stagebench.statistics.comparison import differences
from stagebench.statistics.power import ALPHA
from stagebench.statistics.sequential import looks_taken
from stagebench.statistics.summary import std_of
from stagebench.statistics.verdicts import NO_EFFECT, headline_fields
from stagebench.statistics.wording import figure
from stagebench_kernels.permutation import plain_test

from .fields import RELATIVE_TOLERANCE, Field, shown
from .reading import ArmReading, ReportReading, read_values

_SIZES = (
    "delta_mean",
    "per_seed_diffs",
    "mde",
    "ci95",
    "margin_size",
    "seeds_se",
    "rows_se",
)  # in the metric's own unit
_RATIOS = ("p_value", "p_exact", "p_holm", "mde_rel_pct")
_COUNTS = ("idea_wins", "n_pairs", "seeds_needed")


@dataclass(frozen=True)
class _Inputs:
    """What the per-seed values leave open: the worth of their last printed digit, and float noise."""

    last_place: float = 0.0
    noise: float = 0.0


_EXACT = _Inputs()


@dataclass(frozen=True)
class _Pair:
    reference: ArmReading
    idea: ArmReading
    stated: Field


def check_figures(report: ReportReading) -> None:
    for arm in report.arms:
        _check_results(arm.results, arm.results.get("mean"), arm.values)
        for scores in arm.results.get("metrics").members().values():
            if scores.get("per_seed").present:
                _check_results(scores, scores.get("mean"), read_values(scores.get("per_seed")))
        for entry in arm.sweep:
            _check_results(entry.results, entry.stated_mean, read_values(entry.results.get("per_seed")))
    for budget in report.bench.get("baseline.budgets").items():
        _check_results(budget, budget.get("mean"), read_values(budget.get("per_seed")))
    if report.baseline.values is not None:
        _check_count(report.bench.get("n_seeds"), len(report.baseline.values))
        check_length(report.bench.get("protocol.seeds"), len(report.baseline.values))
    _check_family(report, [_Pair(arm, report.ideas[0], arm.comparison) for arm in report.controls])
    pairs = [_Pair(report.baseline, arm, arm.comparison) for arm in report.ideas]
    comparisons = _check_family(report, pairs, report.bench.get("protocol.looks"))
    if comparisons and report.bench is not report.root:
        for key, right in headline_fields(comparisons[0].verdict, report.confirmed).items():
            check_verdict(report.root.get(key), right, "the comparison and the signature give")


def _check_results(results: Field, mean: Field, values: list[float | None] | None) -> None:
    if values is not None:
        inputs = _inputs(results)
        check_figure(mean, mean_of(values), inputs)
        check_figure(results.get("std"), std_of(values), inputs)
        _check_count(results.get("n"), len(values))


def _check_family(report: ReportReading, pairs: list[_Pair], looks: Field | None = None) -> list[Comparison]:
    """Returns the right comparisons, or none where the report lacks what they need."""
    values = []
    for pair in pairs:
        for key in ("p_value", "delta_mean", "verdict"):
            pair.stated.get(key).required()
        if pair.stated.get("verdict").value == NO_EFFECT:
            pair.stated.get("mde").required()
        reference, idea = pair.reference.values, pair.idea.values
        if reference and idea:
            check_length(pair.idea.results.get("per_seed"), len(reference))
        if (whole := report.pair(pair.reference, pair.idea, pair.stated)) is not None:
            values.append(whole)
    if not pairs or len(values) < len(pairs) or report.higher_is_better is None:
        return []
    rule = _rule(report, pairs[0].stated, values[0])
    if looks is not None and looks.present:
        rule = _check_looks(looks, values, rule)
    comparisons = compare_family(values, rule)
    for pair, comparison in zip(pairs, comparisons, strict=True):
        check_comparison(pair.stated, comparison, pair.reference, pair.idea)
    return comparisons


def _rule(report: ReportReading, stated: Field, pair: Pair) -> Rule:
    """The report's own margin, level and kind of p. One that names no kind may use either."""
    named = (report.bench.get("protocol.name").value, stated.get("p_method").value)
    diffs, p = differences(pair.baseline, pair.idea), stated.get("p_value").number()
    if "stage2" in named or "strict" in named or "exact" in named or diffs is None or p is None:
        legacy = "stage2" in named
    else:
        errors = [abs(plain_test(diffs, method=method).p_value - p) for method in ("stage2", "auto")]
        legacy = errors[0] <= errors[1] or errors[1] > _tolerance(stated.get("p_value"), p, _EXACT)
    return replace(report.rule, p_method="stage2" if legacy else "exact", alpha=stated_alpha(stated))


def stated_alpha(comparison: Field) -> float:
    """A report may hold itself to a stricter level than the usual one."""
    alpha = comparison.get("alpha").number()
    return alpha if alpha is not None and 0 < alpha < ALPHA else ALPHA


def _check_looks(looks: Field, pairs: list[Pair], rule: Rule) -> Rule:
    """Returns the rule of the look at which the run stopped."""
    if (seeds := len(pairs[0].baseline)) not in LOOKS:
        looks.note("verdict", f"the run stopped at {seeds} seeds, but the looks are at {list(LOOKS)}")
        return rule
    right = looks_taken(pairs, rule)
    if check_length(looks, len(right)):
        for stated, look in zip(looks.items(), right, strict=True):
            _check_count(stated.get("n_pairs"), look.n_pairs)
            check_figure(stated.get("p_values"), look.p_values)
            check_verdict(stated.get("alpha"), look.alpha, "the level of this look is")
            check_verdict(stated.get("clear"), look.clear, "the figures at this look give")
    return replace(rule, alpha=right[-1].alpha)


def check_comparison(stated: Field, right: Comparison, reference: ArmReading, idea: ArmReading) -> None:
    inputs = _inputs(reference.results, idea.results)
    for key in _SIZES + _RATIOS:
        check_figure(stated.get(key), getattr(right, key), inputs if key in _SIZES else _EXACT)
    for key in _COUNTS:
        _check_count(stated.get(key), getattr(right, key))
    p = right.p_value if right.p_holm is None else right.p_holm
    grounds = f"p = {figure(p)} at level {right.alpha:g}, with a margin of {100 * right.margin:g}%, gives"
    check_verdict(stated.get("verdict"), right.verdict, grounds)
    check_verdict(stated.get("system_worked"), right.system_worked, grounds)
    check_verdict(stated.get("alpha"), right.alpha, "the level must be")
    check_verdict(stated.get("p_method"), right.p_method, "the protocol and the values call for")


def _inputs(*results: Field) -> _Inputs:
    numbers = [(item, item.number()) for field in results for item in field.get("per_seed").items()]
    largest = max((abs(number) for _, number in numbers if number is not None), default=0.0)
    place = min((item.last_place() for item, number in numbers if number is not None), default=0.0)
    # Values of one or two digits are taken as exact: nobody rounds a metric that far.
    return _Inputs(place if place <= largest / 100 else 0.0, 1e-12 * largest)


def _tolerance(field: Field, stated: float, inputs: _Inputs) -> float:
    place = field.last_place()
    if stated == 0 and place > 1e-3:  # a bare 0 or 0.0 claims zero; it is no rounded figure
        place = 0.0
    # A report that rounds its per-seed values computed its figures before it did so.
    inherited = inputs.last_place if place >= inputs.last_place else 0.0
    return place / 2 + inherited + inputs.noise + RELATIVE_TOLERANCE * abs(stated)


def check_figure(field: Field, right: Any, inputs: _Inputs = _EXACT) -> None:
    if not field.present or (field.value is None and right is None):
        return
    if isinstance(right, list | tuple) and field.value is not None:
        if check_length(field, len(right)):
            for item, value in zip(field.items(), right, strict=True):
                check_figure(item, value, inputs)
    elif (
        field.value is None
        or (right is None and isinstance(field.value, list))
        or (
            (stated := field.number()) is not None
            and (right is None or abs(stated - right) > _tolerance(field, stated, inputs))
        )
    ):
        _note_wrong(field, right)


def _check_count(field: Field, right: int | None) -> None:
    stated = field.number()
    if stated != right and (stated is not None or field.value is None):
        _note_wrong(field, right)


def check_length(field: Field, right: int) -> bool:
    if not field.is_a(list, "a list"):
        return False
    if len(field.value) != right:
        field.note("arithmetic", f"has {len(field.value)} entries, but should have {right}")
    return len(field.value) == right


def _note_wrong(field: Field, right: Any) -> None:
    field.note("arithmetic", f"states {shown(field.value)}, but the per-seed values give {shown(right)}")


def check_verdict(field: Field, right: Any, grounds: str) -> None:
    if isinstance(right, bool | str):
        readable = field.is_a(type(right), "true or false" if isinstance(right, bool) else "a string")
        wrong = readable and field.value != right
    else:
        stated = field.number()
        wrong = field.value is None or (stated is not None and not math.isclose(stated, right))
    if wrong:
        field.note("verdict", f"states {shown(field.value)}, but {grounds} {shown(right)}")
