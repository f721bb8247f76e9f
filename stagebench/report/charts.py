"""The geometry of the report's charts. The templates draw it as inline SVG, with no plotting library."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby, zip_longest

from stagebench.statistics import Comparison, mean_of
from stagebench.statistics.summary import Values, finite_or_none
from stagebench.statistics.wording import config_text, figure, interval_text, signed

from .axes import axis_over, tick_label
from .schema import SweepEntry
from .study_outcome import ArmOutcome

WIDTH, HEIGHT = 380, 230
LEFT, RIGHT, TOP, BOTTOM = 56, 370, 10, 192
_LOG_FROM = 6  # values that span this factor get a logarithmic axis


@dataclass(frozen=True)
class Line:
    """`style` is a list of CSS classes."""

    style: str
    points: list[tuple[float, float]]


@dataclass(frozen=True)
class Dot:
    style: str
    x: float
    y: float
    title: str


@dataclass(frozen=True)
class Chart:
    x_label: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    lines: list[Line] = field(default_factory=list)
    dots: list[Dot] = field(default_factory=list)


@dataclass(frozen=True)
class IntervalChart:
    """Pixels along one axis. `ends` is None below six pairs."""

    ticks: list[tuple[float, str]]
    zero: float
    margin: tuple[float, float]
    mean: float
    ends: tuple[float, float] | None
    seeds: list[float]
    title: str


def paired_chart(arms: Sequence[ArmOutcome], seeds: Sequence[int]) -> Chart:
    """A column per seed, with a dot per arm. A diverged run is a hollow dot on the top edge."""
    values = [[finite_or_none(value) for value in arm.per_seed] for arm in arms]
    x = axis_over([-0.2, len(seeds) - 0.8], LEFT, RIGHT)
    y = axis_over(_finite(*values), BOTTOM, TOP, _LOG_FROM)
    step = -(-len(seeds) // 8)
    chart = Chart("seed", [(x.at(i), str(seed)) for i, seed in enumerate(seeds)][::step], y.ticks())
    for i, (seed, column) in enumerate(zip(seeds, zip(*values, strict=True), strict=True)):
        heights = [TOP if value is None else y.at(value) for value in column]
        chart.lines.append(Line("pair", [(x.at(i), min(heights)), (x.at(i), max(heights))]))
        for index, (arm, value, height) in enumerate(zip(arms, column, heights, strict=True)):
            title = f"{arm.name}, seed {seed}: {figure(value, 'diverged')}"
            chart.dots.append(Dot(_dot_style(index, value), x.at(i), height, title))
    return chart


def interval_chart(comparison: Comparison, reference_mean: float | None) -> IntervalChart | None:
    if comparison.delta_mean is None or reference_mean is None:
        return None
    margin, diffs, ends = comparison.margin * abs(reference_mean), comparison.per_seed_diffs, comparison.ci95
    x = axis_over([-margin, margin, *_finite(diffs)], 10, WIDTH - 10)
    return IntervalChart(
        ticks=x.ticks(most=5),
        zero=x.at(0),
        margin=(x.at(-margin), x.at(margin)),
        mean=x.at(comparison.delta_mean),
        ends=None if ends is None else (x.at(ends[0]), x.at(ends[1])),
        seeds=[x.at(diff) for diff in _finite(diffs)],
        title=f"mean {signed(comparison.delta_mean)}, 95% interval {interval_text(comparison)}",
    )


def sweep_chart(arms: Sequence[ArmOutcome]) -> Chart | None:
    """Against the learning rate, with a line for each setting of the other keys."""
    trials = [trial for arm in arms for trial in arm.sweep]
    if not trials or not all(isinstance(trial.cfg.get("lr"), int | float) for trial in trials):
        return None
    rates = sorted({trial.cfg["lr"] for trial in trials})
    x = axis_over(rates, LEFT, RIGHT, log_from=2)
    y = axis_over(_finite([trial.mean for trial in trials]), BOTTOM, TOP, _LOG_FROM)
    x_ticks: list[tuple[float, str]] = []
    for rate in rates:
        if not x_ticks or x.at(rate) - x_ticks[-1][0] >= 52:  # the width of a label
            x_ticks.append((x.at(rate), tick_label(float(f"{rate:.2g}"))))
    chart = Chart("learning rate", x_ticks, y.ticks())
    for index, arm in enumerate(arms):
        for _, group in groupby(sorted(arm.sweep, key=lambda t: (_other_keys(t), t.cfg["lr"])), _other_keys):
            points = []
            for trial in group:
                mean = trial.mean
                point = (x.at(trial.cfg["lr"]), TOP if mean is None else y.at(mean))
                points += [] if mean is None else [point]
                style = _dot_style(index, mean) + (" chosen" if trial.cfg == arm.best_cfg else "")
                title = f"{arm.name}, {config_text(trial.cfg)}: {figure(mean, 'diverged')}"
                chart.dots.append(Dot(style, *point, title))
            chart.lines.append(Line(arm_style(index), points))
    return chart


def curve_chart(curves: Sequence[Sequence[Values]]) -> Chart | None:
    """`curves` is [arm][seed][epoch]. Each seed is a faint line, and their mean a bold one."""
    rows = [[[finite_or_none(value) for value in row] for row in arm if len(row)] for arm in curves]
    values = _finite(*(row for arm in rows for row in arm))
    if not values:
        return None
    epochs = max(len(row) for arm in rows for row in arm)
    x, y = axis_over([1, epochs], LEFT, RIGHT), axis_over(values, BOTTOM, TOP, _LOG_FROM)
    stride = -(-epochs // 8)
    chart = Chart(
        "epoch", [(x.at(epoch), str(epoch)) for epoch in range(stride, epochs + 1, stride)], y.ticks()
    )

    def line(style: str, row: Values) -> Line:
        return Line(style, [(x.at(i + 1), y.at(value)) for i, value in enumerate(row) if value is not None])

    for index, arm in enumerate(rows):
        style = f"{arm_style(index)} faint" + (" crowded" if len(arm) > 16 else "")
        chart.lines.extend(line(style, row) for row in arm)
    for index, arm in enumerate(rows):
        chart.lines.append(line(arm_style(index), [mean_of(column) for column in zip_longest(*arm)]))
    return chart


def arm_style(index: int) -> str:
    """The baseline's colour is its own; the ideas share five."""
    return f"arm{index and 1 + (index - 1) % 5}"


def _dot_style(index: int, value: float | None) -> str:
    return arm_style(index) + (" diverged" if value is None else "")


def _other_keys(trial: SweepEntry) -> str:
    return config_text({key: value for key, value in trial.cfg.items() if key != "lr"})


def _finite(*rows: Values) -> list[float]:
    return [value for row in rows for value in row if value is not None]
