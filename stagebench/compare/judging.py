"""The verdicts on the arms of a table, in words, with the reasons to doubt them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, starmap

from stagebench.statistics import Comparison, Rule, compare_family, doubts, mean_of, wording
from stagebench.statistics.across_tasks import AcrossTasks, Task, compare_across
from stagebench.statistics.verdicts import DIRECTIONS
from stagebench.statistics.wording import counted, figure
from stagebench_kernels.errors import InputError

from . import names
from .arms import PairedArms
from .column_roles import Layout
from .keys import on_task


@dataclass(frozen=True)
class Judgement:
    idea: str
    tasks: list[Task]
    result: Comparison | AcrossTasks

    def per_task(self) -> Iterator[tuple[Task, Comparison]]:
        result = self.result
        for task in self.tasks:
            yield task, result if isinstance(result, Comparison) else result.per_task[task.name]


def judged(arms: PairedArms, rule: Rule, source: str) -> list[Judgement]:
    """One for each idea."""
    baseline = arms.baseline.values
    ideas = [
        [Task(task, baseline[task], idea.values[task], rule) for task in baseline] for idea in arms.ideas
    ]
    for task in (task for tasks in ideas for task in tasks):
        if doubt := doubts.one_run(task.baseline, task.idea):
            raise InputError(f"{source}: {on_task(task.name)}{doubt}")
    results: Sequence[Comparison | AcrossTasks] = (
        compare_across(ideas)
        if len(baseline) > 1
        else compare_family([(task.baseline, task.idea) for (task,) in ideas], rule)
    )
    judgements = list(map(Judgement, (idea.name for idea in arms.ideas), ideas, results))
    if any(comparison.delta_mean is None for each in judgements for _, comparison in each.per_task()):
        raise InputError(f"the values in {source} are too large to subtract")
    return judgements


def described(judgement: Judgement, baseline: str, rule: Rule) -> str:
    result, direction = judgement.result, DIRECTIONS[rule.higher_is_better]
    if isinstance(result, Comparison):
        lines = [
            f"Mean {_means(judgement.tasks[0])}; {direction}.",
            wording.evidence(result),
            wording.next_step(result),
        ]
    else:
        lines = [
            f"It {wording.overall_phrase(result, baseline)}; {direction}.",
            wording.overall_evidence(result),
            *starmap(_task_line, judgement.per_task()),
        ]
    return "\n  ".join(filter(None, [f"{judgement.idea} against {baseline}: {result.verdict}", *lines]))


def direction_notes(metric: str, rule: Rule) -> Iterator[str]:
    rises = names.rises(metric)
    if rule.higher_is_better and rises is False:
        yield f"higher is taken as better; for {metric!r} you may want to leave out --higher-is-better"
    elif not rule.higher_is_better and (rises or (rises is None and "score" in metric.lower())):
        yield f"lower is taken as better; for {metric!r} you may want --higher-is-better"


def warnings(arms: PairedArms, judgements: list[Judgement], layout: Layout, rule: Rule) -> list[str]:
    """Each ends with its code."""
    found = (*_of_values(arms, judgements, rule), *_of_design(arms, layout))
    return list(dict.fromkeys(f"{text} [{code}]" for code, text in found if text))


def _of_values(arms: PairedArms, judgements: list[Judgement], rule: Rule) -> Iterator[tuple[str, str]]:
    pairs = sum(map(len, arms.baseline.values.values()))
    yield "underpowered", wording.too_few_pairs(pairs, len(arms.ideas))
    every = [
        (arm.name, [v for values in arm.values.values() for v in values])
        for arm in (arms.baseline, *arms.ideas)
    ]
    for (first, a), (second, b) in pairwise(sorted(every, key=lambda arm: arm[1])):
        if doubts.agree(a, b):
            yield "identical_arms", f"{second} and {first} have the same values"
    for judgement in judgements:
        if arms.same_seeds and len(judgement.tasks) > 1:
            yield "correlated_tasks", doubts.correlated_tasks(judgement.tasks)


def _of_design(arms: PairedArms, layout: Layout) -> Iterator[tuple[str, str]]:
    if names.named(layout.seeds, names.FOLD):
        yield (
            "correlated_folds",
            "the folds of a cross-validation share their training data, so they are correlated: p is too "
            "small and the interval too narrow, the more so the more often it is repeated",
        )
    if steps := names.named(layout.seeds, names.STEP):
        yield (
            "correlated_steps",
            f"if {steps[0]!r} counts the points of one curve, they are no independent pairs",
        )
    if layout.tune and layout.select_on == layout.value:
        yield "selected_on_value", "the configs are chosen on the compared values, which flatters each arm"
    for arm in (arms.baseline, *arms.ideas):
        for task, sweep in arm.sweeps.items():
            yield "untuned", doubts.untuned(arm.name, sweep.configs)
            for key, best in sweep.best.items():
                doubt = doubts.grid_edge(arm.name, sweep.configs, key, best)
                yield "grid_edge", doubt and on_task(task) + doubt
    for task, sweep in arms.baseline.sweeps.items() if layout.tune else ():
        for idea in arms.ideas:
            if (own := len(idea.sweeps[task].configs)) != len(sweep.configs):
                trials = f"{arms.baseline.name} had {counted(len(sweep.configs), 'config')}"
                yield "unequal_grids", f"{on_task(task)}{trials} and {idea.name} had {own}"


def _means(task: Task) -> str:
    return f"{figure(mean_of(task.idea))} against {figure(mean_of(task.baseline))}"


def _task_line(task: Task, comparison: Comparison) -> str:
    if comparison.n_pairs == 1:
        return f"{task.name}: {_means(task)}"
    return f"{task.name}: {comparison.verdict}. Mean {_means(task)}. {wording.evidence(comparison)}"
