"""The verdicts on the arms of a table, in words, with the reasons to doubt them."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from stagebench.statistics import Comparison, Rule, compare_family, doubts, mean_of, wording
from stagebench.statistics.across_tasks import AcrossTasks, Task, compare_across
from stagebench.statistics.verdicts import DIRECTIONS, NO_EFFECT, UNCLEAR
from stagebench.statistics.wording import config_text, counted, figure
from stagebench_kernels.errors import InputError

from . import names
from .arms import ArmValues, PairedArms
from .layout import Layout

Result = Comparison | AcrossTasks


def judged(arms: PairedArms, rule: Rule, source: str) -> Sequence[Result]:
    """One for each idea."""
    ideas = [_tasks(arms, idea, rule) for idea in arms.ideas]
    results: Sequence[Result] = (
        compare_across(ideas)
        if len(arms.baseline.values) > 1
        else compare_family([(task.baseline, task.idea) for (task,) in ideas], rule)
    )
    if any(comparison.delta_mean is None for result in results for comparison in _per_task(result)):
        raise InputError(f"the values in {source} are too large to subtract")
    return results


def described(arms: PairedArms, results: Sequence[Result], rule: Rule) -> str:
    baseline, direction, parts = arms.baseline.name, DIRECTIONS[rule.higher_is_better], []
    for idea, result in zip(arms.ideas, results, strict=True):
        tasks = _tasks(arms, idea, rule)
        if isinstance(result, Comparison):
            lines = [
                f"Mean {_means(tasks[0])}; {direction}.",
                wording.evidence(result),
                wording.next_step(result),
            ]
        else:
            lines = [
                f"It {wording.overall_phrase(result, baseline)}; {direction}.",
                wording.overall_evidence(result),
                *(_task_line(task, result.per_task[task.name]) for task in tasks),
            ]
        parts.append("\n  ".join(filter(None, [f"{idea.name} against {baseline}: {result.verdict}", *lines])))
    return "\n\n".join(parts)


def notes(arms: PairedArms, layout: Layout, rule: Rule, select_higher: bool) -> Iterator[str]:
    for arm in (arms.baseline, *arms.ideas) if layout.tune else ():
        for task, sweep in arm.sweeps.items():
            yield (
                f"{_on(task)}{arm.name} is compared at {config_text(sweep.best)}, which of "
                f"{counted(len(sweep.configs), 'config')} has the {'highest' if select_higher else 'lowest'} "
                f"mean {layout.select_on} on {counted(sweep.seeds, 'seed')} ({figure(sweep.mean)})"
            )
    metric = layout.value or arms.baseline.name
    rises = names.rises(metric)
    if rises is (not rule.higher_is_better) or (
        rises is None and "score" in metric.lower() and not rule.higher_is_better
    ):
        yield (
            f"higher is taken as better; for {metric!r} you may want to leave out --higher-is-better"
            if rule.higher_is_better
            else f"lower is taken as better; for {metric!r} you may want --higher-is-better"
        )


def warnings(arms: PairedArms, results: Sequence[Result], layout: Layout, rule: Rule) -> list[str]:
    """Each ends with its code."""
    found = (*_of_values(arms, results, rule), *_of_design(arms, layout))
    return list(dict.fromkeys(f"{text} [{code}]" for code, text in found if text))


def _of_values(arms: PairedArms, results: Sequence[Result], rule: Rule) -> Iterator[tuple[str, str]]:
    pairs = sum(map(len, arms.baseline.values.values()))
    yield "underpowered", wording.too_few_pairs(pairs, len(arms.ideas))
    every = [
        (arm.name, [v for values in arm.values.values() for v in values])
        for arm in (arms.baseline, *arms.ideas)
    ]
    for (first, a), (second, b) in pairwise(sorted(every, key=lambda arm: arm[1])):
        if doubts.agree(a, b):
            yield "identical_arms", f"{second} and {first} have the same values"
    for idea, result in zip(arms.ideas, results, strict=True):
        tasks = _tasks(arms, idea, rule)
        if arms.same_seeds and len(tasks) > 1:
            yield "correlated_tasks", doubts.correlated_tasks(tasks)
        for task, comparison in zip(tasks, _per_task(result), strict=True):
            if comparison.verdict in (NO_EFFECT, UNCLEAR) and comparison.n_pairs > 1:
                doubt = doubts.wide_margin(task.baseline, task.idea, rule.higher_is_better, rule.margin)
                yield "wide_margin", doubt and _on(task.name) + doubt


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
                yield "grid_edge", doubt and _on(task) + doubt
    for task, sweep in arms.baseline.sweeps.items() if layout.tune else ():
        for idea in arms.ideas:
            if (own := len(idea.sweeps[task].configs)) != len(sweep.configs):
                trials = f"{arms.baseline.name} had {counted(len(sweep.configs), 'config')}"
                yield "unequal_grids", f"{_on(task)}{trials} and {idea.name} had {own}"


def _tasks(arms: PairedArms, idea: ArmValues, rule: Rule) -> list[Task]:
    return [Task(task, values, idea.values[task], rule) for task, values in arms.baseline.values.items()]


def _per_task(result: Result) -> list[Comparison]:
    return [result] if isinstance(result, Comparison) else list(result.per_task.values())


def _means(task: Task) -> str:
    return f"{figure(mean_of(task.idea))} against {figure(mean_of(task.baseline))}"


def _task_line(task: Task, comparison: Comparison) -> str:
    if comparison.n_pairs == 1:
        return f"{task.name}: {_means(task)}"
    return f"{task.name}: {comparison.verdict}. Mean {_means(task)}. {wording.evidence(comparison)}"


def _on(task: str) -> str:
    return task and f"on {task}, "
