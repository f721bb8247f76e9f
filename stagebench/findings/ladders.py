"""Recomputes a ladder's multipliers and verdicts from its widths' per-seed values."""

from collections.abc import Sequence

from stagebench.statistics.across_widths import AcrossWidths, Point, Rung, compare_widths

from .fields import Field
from .figures import check_figure, check_length, check_verdict
from .reading import ReportReading, read_values

_GROUNDS = "the widths' values give"


def check_ladder(root: Field, reports: Sequence[ReportReading]) -> None:
    """Leaves a ladder alone whose widths cannot be read, since they have their findings already."""
    stated, widths = root.get("ideas").required(), [each.number() or 0 for each in root.get("widths").items()]
    if not widths or min(widths) <= 0 or len(set(widths)) < len(widths):
        root.get("widths").note("type", "should hold different numbers above 0")
        return
    if not check_length(root.get("widths"), len(reports)):
        return
    rungs = [_rungs(report) for report in reports]
    if not all(rungs) or not all(check_length(stated, len(each)) for each in rungs):
        return
    overalls = compare_widths(widths, rungs)
    check_verdict(root.get("practical_verdict"), overalls[0].verdict, _GROUNDS)
    for idea, right in zip(stated.items(), overalls, strict=True):
        _check_overall(idea.get("overall"), right)


def _rungs(report: ReportReading) -> list[Rung]:
    flops = {key: each.number() for key, each in report.bench.get("runtime.training_flops").members().items()}
    budgets = report.bench.get("baseline.budgets").items()
    baseline = [_point(report.baseline.results, flops.get("baseline"))]
    baseline += [_point(budget, budget.get("training_flops").number()) for budget in budgets]
    ideas = [_point(idea.results, flops.get(idea.key)) for idea in report.ideas]
    pairs = [report.pair(report.baseline, idea, idea.comparison) for idea in report.ideas]
    seeds, points = len(baseline[0].values), [*baseline, *ideas]
    if not all(check_length(budget.get("per_seed").required(), seeds) for budget in budgets):
        return []
    blocks = {len(row) for point in points for row in point.leave_outs if row}
    if None in pairs or len(blocks) > 1 or not all(point.values for point in points):
        return []
    return [
        Rung(baseline, idea, report.rule, pair and pair.withheld)
        for idea, pair in zip(ideas, pairs, strict=True)
    ]


def _point(results: Field, flops: float | None) -> Point:
    leave_outs = [[item.number() for item in row.items()] for row in results.get("leave_outs").items()]
    return Point(
        flops if flops and flops > 0 else None, read_values(results.get("per_seed")) or [], leave_outs
    )


def _check_overall(stated: Field, right: AcrossWidths) -> None:
    check_verdict(stated.get("verdict").required(), right.verdict, _GROUNDS)
    check_figure(stated.get("multiplier"), right.multiplier)
    check_figure(stated.get("ci95"), right.ci95)
    if right.trend is not None:
        check_verdict(stated.get("trend.direction").required(), right.trend.direction, _GROUNDS)
        check_figure(stated.get("trend.factor"), right.trend.factor)
        check_figure(stated.get("trend.ci95"), right.trend.ci95)
    if check_length(stated.get("per_width").required(), len(right.per_width)):
        for field, found in zip(stated.get("per_width").items(), right.per_width, strict=True):
            check_verdict(field.get("verdict").required(), found.verdict, _GROUNDS)
            for key in ("value", "ci95", "p_value", "p_holm"):
                check_figure(field.get(key), getattr(found, key))
