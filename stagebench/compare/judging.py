"""The verdicts on the paired arms of a table."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from stagebench.statistics import Comparison, Rule, compare_family, doubts
from stagebench.statistics.across_tasks import AcrossTasks, Task, compare_across, share_noise
from stagebench.statistics.overlap import compare_folds, compare_folds_across
from stagebench.statistics.verdicts import BETTER, WORSE
from stagebench.tables.located import listed
from stagebench_kernels.errors import InputError

from .keys import on_task
from .pairing import ArmRuns, Pairing

Result = Comparison | AcrossTasks


@dataclass(frozen=True)
class Case:
    """What one idea is judged on. `folds` has each task's k, if the pairs are folds.

    The values of the arm `averaged` are its means over the configs that tie on validation.
    """

    pairing: Pairing
    rules: Mapping[str, Rule]
    folds: Mapping[str, float]
    averaged: ArmRuns | None = None

    @property
    def tasks(self) -> list[Task]:
        pairing, averaged = self.pairing, self.averaged
        return [
            Task(
                task,
                pairs.tied_means[0] if averaged is pairing.baseline else pairs.baseline,
                pairs.tied_means[1] if averaged is pairing.idea else pairs.idea,
                self.rules[task],
            )
            for task, pairs in pairing.tasks.items()
        ]


@dataclass(frozen=True)
class Judgement:
    case: Case
    result: Result

    def per_task(self) -> Iterator[tuple[Task, Comparison]]:
        result = self.result
        for task in self.case.tasks:
            yield task, result if isinstance(result, Comparison) else result.per_task[task.name]


def judged(cases: Sequence[Case]) -> list[Judgement]:
    """One for each idea.

    A seed that is lucky on validation tends to be so on test, so the best of several tied configs is
    flattered. A win that is lost when the winner gets their mean instead is judged on that mean.
    """
    for case in cases:
        _refuse_one_run(case)
    results = _results(cases)
    doubted = [_without_luck(case, result) for case, result in zip(cases, results, strict=True)]
    if any(case.averaged for case in doubted):
        each = zip(cases, doubted, results, _results(doubted), strict=True)
        cases = [case if first.verdict == second.verdict else other for case, other, first, second in each]
        results = _results(cases)
    judgements = list(map(Judgement, cases, results))
    if any(comparison.delta_mean is None for each in judgements for _, comparison in each.per_task()):
        raise InputError(f"the values in {cases[0].pairing.idea.rows.source} are too large to subtract")
    return judgements


def _results(cases: Sequence[Case]) -> Sequence[Result]:
    ideas, folds = [case.tasks for case in cases], [list(case.folds.values()) for case in cases]
    if len(cases[0].rules) > 1:
        return compare_folds_across(ideas, folds) if all(folds) else compare_across(ideas, _same_seeds(cases))
    family = [task for (task,) in ideas]
    if all(folds):
        return compare_folds(family, [k for (k,) in folds])
    return compare_family([(task.baseline, task.idea) for task in family], family[0].rule)


def _refuse_one_run(case: Case) -> None:
    """Among other tasks, one may be so easy or so hard that both arms always get the same value."""
    reasons = [(task, doubts.one_run(task.baseline, task.idea)) for task in case.tasks if not case.folds]
    on_all = all(reason for _, reason in reasons)
    for task, reason in reasons:
        if reason and (on_all or task.baseline != task.idea):
            raise InputError(f"{case.pairing.idea.rows.source}: {on_task(task.name)}{reason}")


def _same_seeds(cases: Sequence[Case]) -> bool:
    """Whether all tasks have them. If not, the overall test needs the tasks' noise to be independent."""
    by_idea = [{tuple(pairs.seeds) for pairs in case.pairing.tasks.values()} for case in cases]
    if all(len(own) == 1 and len(min(own)) > 1 for own in by_idea):
        return True
    for case, own in zip(cases, by_idea, strict=True):
        common, tasks = set.intersection(*map(set, own)), []
        for task, pairs in zip(case.tasks, case.pairing.tasks.values(), strict=True):
            kept = [place for place, seed in enumerate(pairs.seeds) if seed in common]
            baseline, idea = ([values[place] for place in kept] for values in (task.baseline, task.idea))
            tasks.append(replace(task, baseline=baseline, idea=idea))
        if common and share_noise(tasks):
            every = [set(seeds) for each in by_idea for seeds in each]
            lacking = sorted(set.union(*every) - set.intersection(*every))
            raise InputError(
                f"the same seeds favour {case.pairing.idea.name!r} on several tasks. The test allows for "
                f"that if all have the same seeds: leave out {listed(lacking)} with --where 'seed!=SEED'"
            )
    return False


def _without_luck(case: Case, result: Result) -> Case:
    idea, baseline = case.pairing.idea, case.pairing.baseline
    winner = {BETTER: idea, "helps": idea, WORSE: baseline, "harms": baseline}.get(result.verdict)
    if winner is None or all(sweep.tied == 1 for sweep in winner.sweeps.values()):
        return case
    return replace(case, averaged=winner)
