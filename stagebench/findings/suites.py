"""Recomputes a suite's verdicts from its tasks' per-seed values, and checks that the tasks can carry them."""

from collections.abc import Sequence

from stagebench.statistics import Rule, doubts
from stagebench.statistics.across_tasks import AcrossTasks, Task, compare_across
from stagebench.statistics.wording import too_few_pairs

from .fields import Field
from .figures import check_comparison, check_figure, check_length, check_verdict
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
    overalls = compare_across(whole)
    check_verdict(root.get("practical_verdict"), overalls[0].verdict, "the first idea's values give")
    for index, (idea, tasks, right) in enumerate(zip(stated.items(), whole, overalls, strict=True)):
        _check_overall(idea.get("overall"), right)
        per_task = idea.get("overall.per_task").members()
        for task, report in zip(tasks, reports, strict=True):
            if task.name in per_task:
                check_comparison(
                    per_task[task.name], right.per_task[task.name], report.baseline, report.ideas[index]
                )
        if doubt := doubts.correlated_tasks(tasks):
            idea.note("correlated_tasks", f"for {idea.get('name').value}, {doubt}")
    if reason := too_few_pairs(min(len(task.idea) for task in whole[0]), len(reports)):
        root.get("tasks").note("underpowered", f"{reason}, so a harm on one task would go unnamed: add seeds")


def _task(report: ReportReading, index: int) -> Task | None:
    baseline, idea = report.baseline.values, report.ideas[index].values
    if not baseline or not idea or len(baseline) != len(idea) or report.higher_is_better is None:
        return None
    rule = Rule(report.higher_is_better, report.margin)
    return Task(str(report.bench.get("study").required().value), baseline, idea, rule)


def _check_overall(stated: Field, right: AcrossTasks) -> None:
    check_verdict(stated.get("verdict").required(), right.verdict, "the tasks' values give")
    check_figure(stated.get("p_value").required(), right.p_value)
    check_figure(stated.get("p_holm"), right.p_holm)
    for key in ("iqm", "probability_of_improvement"):
        for part in ("value", "ci95"):
            check_figure(stated.get(f"{key}.{part}"), getattr(getattr(right, key), part))
