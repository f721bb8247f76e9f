"""The table of results, apart from any markup."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from stagebench.report import prose, suites
from stagebench.report.schema import AnySuite, BenchReport, Idea, LadderReport, Scores, SuiteReport
from stagebench.statistics import Comparison
from stagebench.statistics.across_tasks import Estimate
from stagebench.statistics.power import ALPHA
from stagebench.statistics.verdicts import PRACTICAL
from stagebench.statistics.wording import counted

from .folder import arms_of

_MOST_DECIMALS = 7


class Figures(str):
    """A cell of numbers and signs. Every other string may hold a user's text."""


Row = list[str]


@dataclass(frozen=True)
class Table:
    """A group has a heading, which may be empty, and rows."""

    name: str
    caption: str
    header: Row
    groups: list[tuple[str, list[Row]]]


def results_table(report: BenchReport | AnySuite) -> Table:
    if isinstance(report, LadderReport):
        return _of_ladder(report)
    return _of_suite(report) if isinstance(report, SuiteReport) else _of_study(report)


def _of_study(bench: BenchReport) -> Table:
    further = list(dict.fromkeys(name for arm in arms_of(bench) for name in arm.metrics))
    rows = list(_rows(arms_of(bench), bench.comparisons, further))
    groups = [("", rows[: 1 + len(bench.ideas)])]
    if bench.controls:
        groups.append((f"Controls, with {bench.idea.name} as the idea", rows[1 + len(bench.ideas) :]))
    corrected = any(comparison.p_holm is not None for comparison in bench.comparisons)
    level = bench.comparison.alpha
    caption = [
        f"Test {bench.metric} on {bench.track} ({bench.metric_direction}): {_method([bench])}",
        *["Where there are several ideas or controls, p is Holm-corrected."] * corrected,
        *[f"Seeds were added in stages, so the ideas are tested at the level {level:g}."] * (level != ALPHA),
        prose.headline(bench),
    ]
    return Table(bench.study, " ".join(caption), _header(_metric(bench), *further), groups)


def _of_suite(suite: SuiteReport) -> Table:
    groups = []
    for task in suite.tasks:
        comparisons = [idea.overall.per_task[task.study] for idea in suite.ideas]
        rows = _rows(arms_of(task)[: 1 + len(comparisons)], comparisons, [])
        groups.append((f"{task.study}: {_metric(task)}", list(rows)))
    gains, chances = [], []
    for idea in suite.ideas:
        overall = idea.overall
        outcome = _outcome(overall.p_value, overall.p_holm, overall.verdict)
        gains.append([idea.name, "", *_estimate(overall.iqm, "+.1%"), *outcome])
        chances.append([idea.name, "", *_estimate(overall.probability_of_improvement, ".0%"), "", ""])
    groups += [
        ("All tasks: interquartile mean gain", gains),
        ("All tasks: probability of improvement", chances),
    ]
    caption = [
        f"Test results on {counted(len(suite.tasks), 'task')}: {_method(suite.tasks)}",
        "A task's p is Holm-corrected among the tasks, and the overall p among the ideas.",
        "Overall intervals resample the seeds within each task"
        + ", and add the luck of the test rows" * any(task.idea.leave_outs for task in suite.tasks)
        + ".",
        suites.headline(suite),
    ]
    return Table(suite.suite, " ".join(caption), _header("Mean ± SD"), groups)


def _of_ladder(ladder: LadderReport) -> Table:
    groups, first = [], ladder.tasks[0]
    for place, (width, task) in enumerate(zip(ladder.widths, ladder.tasks, strict=True)):
        baseline, *ideas = arms = arms_of(task)[: 1 + len(ladder.ideas)]
        number = _format_for(arms)
        rows = [[baseline.name, _spread(baseline, number), "", "", "", ""]]
        for arm, found in zip(ideas, (idea.overall.per_width[place] for idea in ladder.ideas), strict=True):
            sign = {"over": "> ", "under": "< ", None: ""}[found.bound]
            value = "" if found.value is None else Figures(f"{sign}{found.value:.2f}")
            ends = _interval([f"{end:.2f}" for end in found.ci95 or ()])
            outcome = _outcome(found.p_value, found.p_holm, found.verdict)
            rows.append([arm.name, _spread(arm, number), value, ends, *outcome])
        groups.append((f"Width {width}", rows))
    caption = (
        f"Test {first.metric} on {first.track}: mean ± standard deviation (divided by n) over "
        f"{counted(first.n_seeds, 'paired seed')}. The multiplier is the FLOPs that the baseline needs to "
        f"reach the idea's loss, over the idea's own. p is of a paired test at equal FLOPs"
        f"{', Holm-corrected among the ideas' * (len(ladder.ideas) > 1)}. {ladder.verdict}"
    )
    return Table(
        ladder.suite, caption, ["Arm", _metric(first), "Multiplier", "95% interval", "p", "Verdict"], groups
    )


def _header(*metrics: str) -> Row:
    return ["Arm", *metrics, "Difference", "95% interval", "p", "Verdict"]


def _metric(bench: BenchReport) -> str:
    return f"{bench.metric} {'↑' if bench.higher_is_better else '↓'}"


def _method(tasks: Sequence[BenchReport]) -> str:
    diverged = any(arm.mean is None for task in tasks for arm in arms_of(task))
    rows = ", widened for the luck of the test rows" * any(task.idea.leave_outs for task in tasks)
    flattered = any(task.protocol.name == "stage2" for task in tasks)
    return (
        f"mean ± standard deviation (divided by n) over {counted(tasks[0].n_seeds, 'paired seed')}. "
        f"Differences are the idea's value minus the other's, with the interval and the two-sided p of a "
        f"paired permutation test{rows}{', or of a sign test where a run diverged' * diverged}."
        f"{' The arms were tuned on the test metric.' * flattered}"
    )


def _rows(arms: Sequence[Idea], comparisons: Sequence[Comparison], further: Sequence[str]) -> Iterator[Row]:
    """The first arm is the baseline, and has no comparison."""
    number = _format_for(arms)
    others = {
        name: _format_for([arm.metrics[name] for arm in arms if name in arm.metrics]) for name in further
    }
    for arm, c in zip(arms, [None, *comparisons], strict=True):
        row = [arm.name, _spread(arm, number)]
        row += [_spread(arm.metrics[name], others[name]) if name in arm.metrics else "" for name in further]
        if c is None:
            yield [*row, "", "", "", ""]
            continue
        difference = "" if c.delta_mean is None else Figures(number(c.delta_mean, "+"))
        interval = _interval([number(end, "+") for end in c.ci95 or ()])
        yield [*row, difference, interval, *_outcome(c.p_value, c.p_holm, PRACTICAL[c.verdict])]


def _format_for(scores: Sequence[Scores]) -> Callable[[float, str], str]:
    """One number of decimals for all: two digits of the smallest spread, and three to seven of the means."""

    def lead(values: Sequence[float | None]) -> int | None:
        return min((math.floor(math.log10(abs(value))) for value in values if value), default=None)

    mean, spread = lead([score.mean for score in scores]) or 0, lead([score.std for score in scores])
    decimals = max(0, 2 - mean, min(6 - mean, 0 if spread is None else 1 - spread))

    def number(value: float, sign: str) -> str:
        if value and (decimals > _MOST_DECIMALS or abs(value) >= 1e7):
            return f"{value:{sign}.3g}"
        return f"{value:{sign}.{min(decimals, _MOST_DECIMALS)}f}"

    return number


def _spread(scores: Scores, number: Callable[[float, str], str]) -> str:
    if scores.mean is None or scores.std is None:
        return f"{scores.per_seed.count(None)} of {scores.n} diverged"
    return Figures(f"{number(scores.mean, '')} ± {number(scores.std, '')}")


def _interval(ends: Sequence[str]) -> str:
    return Figures(f"[{', '.join(ends)}]") if ends else ""


def _estimate(estimate: Estimate, form: str) -> Row:
    value = "" if estimate.value is None else Figures(f"{estimate.value:{form}}")
    return [value, _interval([f"{end:{form}}" for end in estimate.ci95 or ()])]


def _outcome(p_value: float, p_holm: float | None, verdict: str) -> Row:
    return [Figures(f"{p_value if p_holm is None else p_holm:.3g}"), verdict.replace("_", " ")]
