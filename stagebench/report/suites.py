"""A suite's report, from those of its studies."""

from collections.abc import Sequence

from stagebench.findings import SUITE_VERSION
from stagebench.statistics import Rule, doubts
from stagebench.statistics.across_tasks import Task, compare_across
from stagebench.statistics.comparison import paired_leave_outs
from stagebench.statistics.wording import WITHHELD, counted, overall_evidence, overall_phrase

from .prose import DOUBTS, SEEDS_ALONE, baseline_phrase, budget_text, with_doubts
from .schema import BenchReport, SuiteIdea, SuiteReport
from .warnings import suite_warnings

_STAGE2 = "The stage2 protocol tunes on the test metric, so a claim should rest on the strict protocol."


def build_suite(name: str, tasks: Sequence[BenchReport], how_to_run: str) -> SuiteReport:
    places = range(len(tasks[0].ideas))
    ideas = [[_task(task, place) for task in tasks] for place in places]
    strict = all(task.protocol.name == "strict" for task in tasks)
    overalls = compare_across(ideas, same_seeds=strict)
    names = [" / ".join(dict.fromkeys(task.ideas[place].name for task in tasks)) for place in places]
    own = [("underpowered", doubts.too_few_for_tasks(ideas[0]))]
    own += [("correlated_tasks", doubts.correlated_tasks(its_tasks)) for its_tasks in ideas if not strict]
    suite = SuiteReport(
        suite_version=SUITE_VERSION,
        suite=name,
        practical_verdict=overalls[0].verdict,
        verdict="",
        how_to_run=how_to_run,
        limitations=_limitations(tasks),
        ideas=[SuiteIdea(name=name, overall=overall) for name, overall in zip(names, overalls, strict=True)],
        warnings=suite_warnings([(code, doubt) for code, doubt in own if doubt], tasks),
        tasks=list(tasks),
    )
    evidence = [f"{idea.name}: {overall_evidence(idea.overall)}" for idea in suite.ranking]
    return suite.model_copy(update={"verdict": " ".join([headline(suite), *evidence])})


def headline(suite: SuiteReport) -> str:
    """A sentence for each idea, the best first, and the doubts."""
    baseline, budgets = baseline_phrase(suite.tasks), set(map(budget_text, suite.tasks))
    budget = " at each task's budget" if len(budgets) > 1 else f" after {max(budgets)}" * any(budgets)
    sentences = [
        f"The idea ({idea.name}) {overall_phrase(idea.overall, baseline, budget)}" for idea in suite.ranking
    ]
    found = {
        doubt: [task for task in suite.tasks if any(w.code == code for w in task.warnings)]
        for code, doubt in DOUBTS.items()
    }
    for code, reason in WITHHELD.items():
        found[reason] = [t for t in suite.tasks if any(c.withheld == code for _, c in t.ranking)]
    found[f"it {SEEDS_ALONE},"] = [task for task in suite.tasks if task.protocol.noise == "seeds"]
    clauses = [f"{doubt} on {', '.join(t.study for t in tasks)}" for doubt, tasks in found.items() if tasks]
    if any(warning.code == "correlated_tasks" for warning in suite.warnings):
        clauses.append("the tasks do not look independent")
    if len(sentences) == 1 or not clauses:
        return with_doubts(". ".join(sentences), clauses)
    return f"{'. '.join(sentences)}. But {', and '.join(clauses)}."


def _task(task: BenchReport, place: int) -> Task:
    baseline, idea, comparison = task.baseline.full, task.ideas[place], task.comparisons[place]
    rule = Rule(
        task.higher_is_better,
        comparison.margin,
        alpha=comparison.alpha,
        reference=task.protocol.name == "stage2",
    )
    leave_outs = paired_leave_outs(baseline.leave_outs, idea.leave_outs)
    return Task(task.study, baseline.per_seed, idea.per_seed, rule, leave_outs, comparison.withheld)


def _limitations(tasks: Sequence[BenchReport]) -> str:
    sentences = [
        f"The verdict is about {'this task' if len(tasks) == 1 else f'these {len(tasks)} tasks'}, at their "
        f"sizes, budgets and grids, on {counted(tasks[0].n_seeds, 'seed')} each.",
        "Its p and its intervals cover the randomness of training there"
        + ", and of the test rows" * all(task.protocol.noise != "seeds" for task in tasks)
        + ".",
        "The tasks were chosen, not sampled, so it claims nothing about other tasks or larger models.",
    ]
    return " ".join(sentences + [_STAGE2] * any(task.protocol.name == "stage2" for task in tasks))
