"""A suite's report, from those of its studies."""

from collections.abc import Sequence

from stagebench.findings import SUITE_VERSION, audit_report
from stagebench.statistics import Rule
from stagebench.statistics.across_tasks import Task, compare_across
from stagebench.statistics.wording import counted, overall_evidence, overall_phrase

from .prose import DOUBTS, baseline_phrase, with_doubts
from .schema import BenchReport, ReportWarning, SuiteIdea, SuiteReport

_STAGE2 = "The stage2 protocol tunes on the test metric, so a claim should rest on the strict protocol."


def build_suite(name: str, tasks: Sequence[BenchReport], how_to_run: str) -> SuiteReport:
    places = range(len(tasks[0].ideas))
    overalls = compare_across([[_task(task, place) for task in tasks] for place in places])
    names = [" / ".join(dict.fromkeys(task.ideas[place].name for task in tasks)) for place in places]
    suite = SuiteReport(
        suite_version=SUITE_VERSION,
        suite=name,
        practical_verdict=overalls[0].verdict,
        verdict="",
        how_to_run=how_to_run,
        limitations=_limitations(tasks),
        ideas=[SuiteIdea(name=name, overall=overall) for name, overall in zip(names, overalls, strict=True)],
        warnings=[],
        tasks=list(tasks),
    )
    own = [finding for finding in audit_report(suite.to_dict()) if not finding.path.startswith("tasks[")]
    warnings = [ReportWarning(code=finding.code, message=finding.message) for finding in own]
    for task in tasks:
        warnings += [
            ReportWarning(code=w.code, message=f"on {task.study}, {w.message}") for w in task.warnings
        ]
    suite = suite.model_copy(update={"warnings": warnings})
    evidence = [f"{idea.name}: {overall_evidence(idea.overall)}" for idea in suite.ranking]
    return suite.model_copy(update={"verdict": " ".join([headline(suite), *evidence])})


def headline(suite: SuiteReport) -> str:
    """A sentence for each idea, the best first, and the doubts."""
    baseline = baseline_phrase(suite.tasks)
    sentences = [f"The idea ({idea.name}) {overall_phrase(idea.overall, baseline)}" for idea in suite.ranking]
    found = []
    for code, doubt in DOUBTS.items():
        if names := [task.study for task in suite.tasks if any(w.code == code for w in task.warnings)]:
            found.append(f"{doubt} on {', '.join(names)}")
    if any(warning.code == "correlated_tasks" for warning in suite.warnings):
        found.append("the tasks do not look independent")
    if len(sentences) == 1 or not found:
        return with_doubts(". ".join(sentences), found)
    return f"{'. '.join(sentences)}. But {', and '.join(found)}."


def _task(task: BenchReport, place: int) -> Task:
    rule = Rule(task.higher_is_better, task.comparison.margin)
    return Task(task.study, task.baseline.full.per_seed, task.ideas[place].per_seed, rule)


def _limitations(tasks: Sequence[BenchReport]) -> str:
    sentences = [
        f"The verdict is about {'this task' if len(tasks) == 1 else f'these {len(tasks)} tasks'}, at their "
        f"sizes, budgets and grids, on {counted(tasks[0].n_seeds, 'seed')} each.",
        "Its p and its intervals cover the randomness of training there.",
        "The tasks were chosen, not sampled, so it claims nothing about other tasks or larger models.",
    ]
    return " ".join(sentences + [_STAGE2] * any(task.protocol.name == "stage2" for task in tasks))
