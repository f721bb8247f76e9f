"""Recomputes a suite's verdicts from its tasks' per-seed values, and checks that the tasks can carry them."""

from collections.abc import Sequence
from dataclasses import replace

from stagebench.statistics import doubts
from stagebench.statistics.across_tasks import AcrossTasks, Task, compare_across

from .fields import Field
from .figures import check_comparison, check_figure, check_length, check_verdict, stated_alpha
from .reading import ReportReading


def check_suite(root: Field, reports: Sequence[ReportReading]) -> None:
    """Leaves a suite alone whose tasks cannot be read, since they have their findings already."""
    stated = root.get("ideas").required()
    if root.get("tasks").value == []:
        root.get("tasks").note("type", "is empty, but should hold a report for each task")
    if not reports or not all(check_length(stated, len(report.ideas)) for report in reports):
        return
    ideas = [[_task(report, index) for report in reports] for index in range(len(stated.value))]
    whole = [[task for task in tasks if task is not None] for tasks in ideas]
    if whole != ideas:
        return
    same_seeds = (
        not any(report.rule.reference for report in reports) and len({len(t.idea) for t in whole[0]}) == 1
    )
    overalls = compare_across(whole, same_seeds)
    check_verdict(root.get("practical_verdict"), overalls[0].verdict, "the first idea's values give")
    for index, (idea, tasks, right) in enumerate(zip(stated.items(), whole, overalls, strict=True)):
        _check_overall(idea.get("overall"), right)
        per_task = idea.get("overall.per_task").members()
        for task, report in zip(tasks, reports, strict=True):
            if task.name in per_task:
                check_comparison(
                    per_task[task.name], right.per_task[task.name], report.baseline, report.ideas[index]
                )
        if not same_seeds and (doubt := doubts.correlated_tasks(tasks)):
            idea.note("correlated_tasks", f"for {idea.get('name').value}, {doubt}")
    if doubt := doubts.too_few_for_tasks(whole[0]):
        root.get("tasks").note("underpowered", doubt)


def _task(report: ReportReading, index: int) -> Task | None:
    idea = report.ideas[index]
    if (
        pair := report.pair(report.baseline, idea, idea.comparison)
    ) is None or report.higher_is_better is None:
        return None
    name = str(report.bench.get("study").required().value)
    rule = replace(report.rule, alpha=stated_alpha(idea.comparison))
    return Task(name, pair.baseline, pair.idea, rule, pair.leave_outs, pair.withheld)


def _check_overall(stated: Field, right: AcrossTasks) -> None:
    check_verdict(stated.get("verdict").required(), right.verdict, "the tasks' values give")
    check_figure(stated.get("p_value").required(), right.p_value)
    check_figure(stated.get("p_holm"), right.p_holm)
    for key in ("iqm", "probability_of_improvement"):
        for part in ("value", "ci95"):
            check_figure(stated.get(f"{key}.{part}"), getattr(getattr(right, key), part))
