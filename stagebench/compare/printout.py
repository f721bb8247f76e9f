"""A verdict in words: its figures, what it covers, and the reasons to doubt the experiment."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from stagebench.statistics import Comparison, doubts, mean_of, wording
from stagebench.statistics.across_tasks import AcrossTasks, Task
from stagebench.statistics.verdicts import DIRECTIONS
from stagebench.statistics.wording import counted, figure, signed

from .column_roles import Layout
from .judging import Case, Judgement
from .keys import on_task


def described(judgement: Judgement) -> str:
    case, result = judgement.case, judgement.result
    baseline, directions = case.pairing.baseline.name, {rule.higher_is_better for rule in case.rules.values()}
    direction = f"; {DIRECTIONS[min(directions)]}" if len(directions) == 1 else ""
    if isinstance(result, Comparison):
        lines = [
            f"Mean {_means(case.tasks[0])}{direction}.",
            _evidence(result, case),
            wording.next_step(result),
        ]
    else:
        lines = [
            f"It {wording.overall_phrase(result, baseline)}{direction}.",
            _overall_evidence(result, case),
            *(_task_line(task, each, case, not direction) for task, each in judgement.per_task()),
        ]
    heading = f"{case.pairing.idea.name} against {baseline}: {result.verdict}"
    return "\n  ".join(filter(None, [heading, *lines, *scope(case)]))


def scope(case: Case) -> Iterator[str]:
    """Sentences on what the verdict covers."""
    pairing = case.pairing
    if case.folds:
        folds = " or ".join(f"{k:g}" for k in sorted(set(case.folds.values())))
        yield f"This covers the folds alone, allowing for their overlap in {folds}-fold cross-validation."
    elif len(pairing.tasks) > 1 and all(len(pairs.seeds) == 1 for pairs in pairing.tasks.values()):
        yield "This covers the tasks alone, with one run of each arm on each."
    else:
        yield "This covers the seeds alone, not the luck of a test set that they share."
    if pairing.lost:
        yield f"It leaves out {counted(pairing.lost, 'pair')} in which only one of the two runs finished."
    if case.averaged:
        yield (
            f"{case.averaged.name} counts with its mean over the configs that tie on validation. Its best "
            f"one wins, but was picked on the same seeds: run that on new seeds to settle it."
        )


def warnings(judgements: Sequence[Judgement], layout: Layout) -> list[str]:
    """Each ends with its code."""
    found = (*_of_values(judgements), *_of_sweeps([each.case for each in judgements], layout))
    return list(dict.fromkeys(f"{text} [{code}]" for code, text in found if text))


def _of_values(judgements: Sequence[Judgement]) -> Iterator[tuple[str, str]]:
    values = {}
    for judgement in judgements:
        case, tasks = judgement.case, judgement.case.tasks
        values[case.pairing.baseline.name] = [value for task in tasks for value in task.baseline]
        values[case.pairing.idea.name] = own = [value for task in tasks for value in task.idea]
        if not case.folds:
            yield "underpowered", wording.too_few_pairs(len(own), len(judgements))
        if not case.folds and len(tasks) > 1 and len(own) > len(tasks):
            yield "underpowered", doubts.too_few_for_tasks(tasks)
    for (first, a), (second, b) in pairwise(sorted(values.items(), key=lambda arm: arm[1])):
        if doubts.agree(a, b):
            yield "identical_arms", f"{second} and {first} have the same values"


def _of_sweeps(cases: Sequence[Case], layout: Layout) -> Iterator[tuple[str, str]]:
    baseline, ideas = cases[0].pairing.baseline, [case.pairing.idea for case in cases]
    for arm in (baseline, *ideas):
        for task, sweep in arm.sweeps.items():
            yield "untuned", doubts.untuned(arm.name, sweep.configs)
            for key, best in sweep.best.items():
                doubt = doubts.grid_edge(arm.name, sweep.configs, key, best)
                yield "grid_edge", doubt and on_task(task) + doubt
    for case in cases if layout.tune else ():
        idea = case.pairing.idea
        for task in case.pairing.tasks:
            theirs, own = (len(arm.sweeps[task].configs) for arm in (baseline, idea))
            if own != theirs:
                trials = f"{baseline.name} had {counted(theirs, 'config')}"
                yield "unequal_grids", f"{on_task(task)}{trials} and {idea.name} had {own}"


def _means(task: Task) -> str:
    return f"{figure(mean_of(task.idea))} against {figure(mean_of(task.baseline))}"


def _evidence(c: Comparison, case: Case) -> str:
    if not case.folds:
        return wording.evidence(c)
    interval = f" (95% interval {wording.interval_text(c)})" if c.ci95 else ""
    size = f"mean difference {signed(c.delta_mean)}{interval}"
    return f"The idea wins {c.idea_wins} of {c.n_pairs} folds; {size}; {_corrected_p(c)}."


def _overall_evidence(overall: AcrossTasks, case: Case) -> str:
    if not case.folds:
        return wording.overall_evidence(overall)
    return f"Interquartile mean gain {wording.estimate_text(overall.iqm, '+.1%')}; {_corrected_p(overall)}."


def _corrected_p(test: Comparison | AcrossTasks) -> str:
    after_holm = "" if test.p_holm is None else f", {figure(test.p_holm)} after Holm's correction"
    return f"Nadeau and Bengio's corrected p = {figure(test.p_value)}{after_holm}"


def _task_line(task: Task, comparison: Comparison, case: Case, with_direction: bool) -> str:
    means = _means(task) + (f"; {DIRECTIONS[task.rule.higher_is_better]}" if with_direction else "")
    if comparison.n_pairs == 1:
        return f"{task.name}: {means}"
    return f"{task.name}: {comparison.verdict}. Mean {means}. {_evidence(comparison, case)}"
