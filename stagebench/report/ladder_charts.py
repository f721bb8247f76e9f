"""A ladder's charts: the metric against compute, and the multiplier against the width."""

from stagebench.statistics import mean_of

from .axes import axis_over
from .charts import BOTTOM, LEFT, RIGHT, TOP, Chart, arm_style
from .ladders import multiplier_text, rungs_of
from .schema import LadderReport

_GIGA = 1e9


def compute_chart(ladder: LadderReport) -> Chart | None:
    """A line through each width's baselines, and a rule from each idea to where it is matched."""
    by_width = [rungs_of(task) for task in ladder.tasks]
    points = [point for rungs in by_width for rung in rungs for point in (*rung.baseline, rung.idea)]
    shown = [(p.flops / _GIGA, mean) for p in points if p.flops and (mean := mean_of(p.values)) is not None]
    if not shown:
        return None
    x = axis_over([flops for flops, _ in shown], LEFT, RIGHT, log_from=1)
    chart = Chart("training GFLOP", x, x.ticks(), axis_over([mean for _, mean in shown], BOTTOM, TOP))
    for place, (width, rungs) in enumerate(zip(ladder.widths, by_width, strict=True)):
        curve = [((point.flops or 0) / _GIGA, mean_of(point.values)) for point in rungs[0].curve]
        chart.add_line(arm_style(0), curve)
        for flops, mean in curve:
            chart.add_dot(arm_style(0), flops, mean, f"{ladder.tasks[0].baseline.name}, width {width}")
        for index, (idea, rung) in enumerate(zip(ladder.ideas, rungs, strict=True), 1):
            flops, mean = (rung.idea.flops or 0) / _GIGA, mean_of(rung.idea.values)
            if mean is not None and (multiplier := idea.overall.per_width[place].value):
                chart.add_line("zero", [(flops, mean), (flops * multiplier, mean)])
            if mean is not None and flops:
                chart.add_dot(arm_style(index), flops, mean, f"{idea.name}, width {width}")
    return chart


def multiplier_chart(ladder: LadderReport) -> Chart:
    found = [each for idea in ladder.ideas for each in idea.overall.per_width if each.value]
    values = [value for each in found for value in (each.value or 1, *(each.ci95 or ()))]
    x = axis_over([-0.4, len(ladder.widths) - 0.6], LEFT, RIGHT)
    ticks = [(x.at(place), str(width)) for place, width in enumerate(ladder.widths)]
    chart = Chart("width", x, ticks, axis_over([0.9, 1.1, *values], BOTTOM, TOP, log_from=6))
    chart.add_line("zero", [(x.low, 1), (x.high, 1)])
    for index, idea in enumerate(ladder.ideas, 1):
        style, shift = arm_style(index), 0.5 * (index / (len(ladder.ideas) + 1) - 0.5)
        marks = [(place + shift, each) for place, each in enumerate(idea.overall.per_width)]
        chart.add_line(f"{style} faint", [(at, each.value) for at, each in marks])
        for (at, each), width in zip(marks, ladder.widths, strict=True):
            chart.add_line(style, [(at, end) for end in each.ci95 or ()])
            if each.value:
                title = f"{idea.name}, width {width}: {multiplier_text(each)}"
                chart.dots.append(
                    (style + " diverged" * bool(each.bound), x.at(at), chart.y.at(each.value), title)
                )
    return chart
