"""A ladder's report, from those of its widths."""

from collections.abc import Sequence

from stagebench.findings import SUITE_VERSION
from stagebench.statistics import Rule
from stagebench.statistics.across_widths import (
    MARGIN,
    AcrossWidths,
    Multiplier,
    Point,
    Rung,
    Trend,
    compare_widths,
)
from stagebench.statistics.wording import WITHHELD, counted

from .prose import DOUBTS, baseline_phrase, with_doubts
from .schema import BenchReport, LadderIdea, LadderReport
from .warnings import suite_warnings


def build_ladder(name: str, tasks: Sequence[BenchReport], how_to_run: str) -> LadderReport:
    widths = [task.protocol.width or 0 for task in tasks]
    overalls = compare_widths(widths, [rungs_of(task) for task in tasks])
    ladder = LadderReport(
        suite_version=SUITE_VERSION,
        suite=name,
        practical_verdict=overalls[0].verdict,
        verdict="",
        how_to_run=how_to_run,
        limitations=_limitations(tasks),
        widths=widths,
        ideas=[
            LadderIdea(name=idea.name, overall=overall)
            for idea, overall in zip(tasks[0].ideas, overalls, strict=True)
        ],
        warnings=suite_warnings([], tasks),
        tasks=list(tasks),
    )
    return ladder.model_copy(update={"verdict": headline(ladder)})


def rungs_of(task: BenchReport) -> list[Rung]:
    """One for each idea."""
    full, flops = task.baseline.full, task.runtime.training_flops
    points = [Point(flops["baseline"], full.per_seed, full.leave_outs)]
    points += [Point(each.training_flops, each.per_seed, each.leave_outs) for each in task.baseline.budgets]
    rule = Rule(task.higher_is_better, reference=task.protocol.name == "stage2")
    keys = ["idea", *(f"idea:{idea.name}" for idea in task.other_ideas)]
    return [
        Rung(points, Point(flops[key], idea.per_seed, idea.leave_outs), rule, comparison.withheld)
        for key, idea, comparison in zip(keys, task.ideas, task.comparisons, strict=False)
    ]


def headline(ladder: LadderReport) -> str:
    """A sentence for each idea, the best first, about the widest model."""
    widest, sentences = ladder.tasks[-1], []
    baseline = f"{baseline_phrase([widest])} ({widest.baseline.name})"
    for idea in ladder.ranking:
        withheld = widest.comparisons[ladder.ideas.index(idea)].withheld
        outcome = _outcome(idea.overall.per_width[-1], f"{baseline} at width {ladder.widths[-1]}")
        if withheld:
            outcome = f"gets no verdict at width {ladder.widths[-1]}, since {WITHHELD[withheld]}"
        sentences.append(f"The idea ({idea.name}) {outcome}{_trend_clause(idea.overall)}")
    codes = {warning.code for warning in ladder.warnings}
    return with_doubts(". ".join(sentences), [doubt for code, doubt in DOUBTS.items() if code in codes])


def multiplier_text(found: Multiplier) -> str:
    """Such as "1.31 (1.22 to 1.40)"."""
    if found.value is None:
        return "none"
    return f"{found.bound or ''} {found.value:.2f}{_ends(found.ci95)}".strip()


def trend_text(trend: Trend | None) -> str:
    if trend is None:
        return "A trend takes two widths at which the multiplier has an interval."
    return f"Each doubling of the width multiplies it by {trend.factor:.2f}{_ends(trend.ci95)}."


def _outcome(found: Multiplier, baseline: str) -> str:
    """Follows "The idea"."""
    if found.value is None:
        way = {"helps": "beats", "harms": "is worse than"}.get(found.verdict, "does not differ clearly from")
        return f"{way} {baseline}, with no compute multiplier, since runs diverged or FLOPs were not counted"
    if found.verdict == "no_effect":
        return f"needs as much compute as {baseline}, to within {MARGIN:g} times: {multiplier_text(found)}"
    if found.verdict == "inconclusive":
        return f"does not differ clearly from {baseline}: its compute multiplier is {multiplier_text(found)}"
    power, way = (1, "less") if found.verdict == "helps" else (-1, "more")
    ends = found.ci95 and sorted(end**power for end in found.ci95)
    size = f"{'over ' * bool(found.bound)}{found.value**power:.2f}"
    return f"needs {size} times {way} compute{_ends(ends)} than {baseline}"


def _trend_clause(overall: AcrossWidths) -> str:
    """Of the figure that the sentence gives, which for a harm is the multiplier's inverse."""
    if overall.trend is None:
        return ""
    if overall.trend.direction == "unclear":
        return ", with no clear trend in width"
    grows = (overall.trend.direction == "growing") != (overall.verdict == "harms")
    subject = {"helps": "a saving that is ", "harms": "a cost that is "}.get(overall.verdict, "")
    return f", {subject}{'growing' if grows else 'shrinking'} with width"


def _ends(ends: Sequence[float] | None) -> str:
    return f" ({ends[0]:.2f} to {ends[1]:.2f})" if ends else ""


def _limitations(tasks: Sequence[BenchReport]) -> str:
    sizes = [f"{task.runtime.parameters['baseline']:,.0f}" for task in (tasks[0], tasks[-1])]
    return (
        f"The verdict is that of the widest model, on {tasks[0].track} and "
        f"{counted(tasks[0].n_seeds, 'seed')}. The baseline has {' to '.join(dict.fromkeys(sizes))} "
        "parameters, and a far larger model may differ. "
        "Compute is the FLOPs of the model's matrix products: an optimiser's own work is not counted. "
        "At other budgets the baseline keeps its tuned config; past them, or past the end of the text, a "
        "multiplier is only a bound. The intervals cover seeds and test rows, but not the luck of tuning."
    )
