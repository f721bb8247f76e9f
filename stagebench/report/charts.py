"""The geometry of the report's charts. The templates draw it as inline SVG, with no plotting library."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count, groupby, zip_longest
from typing import TypeVar

import numpy as np

from stagebench.statistics import mean_of
from stagebench.statistics.power import half_width
from stagebench.statistics.summary import Values, complete
from stagebench.statistics.wording import config_text, figure

from .axes import Axis, axis_over, tick_label
from .schema import SuiteReport, SweepEntry
from .tested_arms import ArmOutcome

WIDTH, HEIGHT = 380, 230
LEFT, RIGHT, TOP, BOTTOM = 56, 370, 10, 192
_LOG_FROM = 6  # values that span this factor get a logarithmic axis
_MOST_POINTS = 200  # of a line
_LONGEST_LABEL = 19

Point = TypeVar("Point")
Points = Sequence[tuple[float, float | None]]


@dataclass(frozen=True)
class Chart:
    """It takes data, and holds pixels. A style is a list of CSS classes."""

    x_label: str
    x: Axis
    x_ticks: list[tuple[float, str]]
    y: Axis
    lines: list[tuple[str, list[tuple[float, float]]]] = field(default_factory=list)
    dots: list[tuple[str, float, float, str]] = field(default_factory=list)
    bands: list[tuple[str, list[tuple[float, float]]]] = field(
        default_factory=list
    )  # polygons, behind the rest
    rows: list[tuple[float, str]] | None = None  # labels in place of the y axis' ticks

    @property
    def y_ticks(self) -> list[tuple[float, str]]:
        return self.y.ticks() if self.rows is None else self.rows

    @property
    def height(self) -> float:
        return self.y.start + HEIGHT - BOTTOM

    def add_line(self, style: str, points: Iterable[tuple[float, float | None]]) -> None:
        self.lines.append((style, [(self.x.at(x), self.y.at(y)) for x, y in points if y is not None]))

    def add_dot(self, style: str, x: float, value: float | None, name: str) -> float:
        """A diverged run is a hollow dot on the top edge. Returns the dot's height."""
        style, height = (f"{style} diverged", TOP) if value is None else (style, self.y.at(value))
        self.dots.append((style, self.x.at(x), height, f"{name}: {figure(value, 'diverged')}"))
        return height


def paired_chart(arms: Sequence[ArmOutcome], seeds: Sequence[int]) -> Chart:
    """A column per seed, with a dot per arm."""
    x = axis_over([-0.2, len(seeds) - 0.8], LEFT, RIGHT)
    ticks = [(x.at(i), str(seed)) for i, seed in enumerate(seeds)][:: -(-len(seeds) // 8)]
    chart = Chart("seed", x, ticks, _value_axis(arm.per_seed for arm in arms))
    for i, seed in enumerate(seeds):
        heights = [
            chart.add_dot(arm_style(index), i, arm.per_seed[i], f"{arm.name}, seed {seed}")
            for index, arm in enumerate(arms)
        ]
        chart.lines.append(("pair", [(x.at(i), min(heights)), (x.at(i), max(heights))]))
    return chart


def difference_axis(diffs: Sequence[float], margin: float) -> Axis:
    return axis_over([-margin, margin, *diffs], 10, WIDTH - 10)


def sweep_chart(arms: Sequence[ArmOutcome]) -> Chart | None:
    """Against the learning rate, with a line for each setting of the other keys."""
    sweeps = [on_common_ground(arm.sweep) for arm in arms]
    trials = [trial for sweep in sweeps for trial in sweep]
    if not trials or not all(isinstance(trial.cfg.get("lr"), int | float) for trial in trials):
        return None
    rates = sorted({trial.cfg["lr"] for trial in trials})
    x = axis_over(rates, LEFT, RIGHT, log_from=2)
    ticks: list[tuple[float, str]] = []
    for rate in rates:
        if not ticks or x.at(rate) - ticks[-1][0] >= 52:  # the width of a label
            ticks.append((x.at(rate), tick_label(float(f"{rate:.2g}"))))
    chart = Chart("learning rate", x, ticks, _value_axis([[trial.mean for trial in trials]]))
    for index, arm in enumerate(arms):
        ordered = sorted(sweeps[index], key=lambda trial: (_other_keys(trial), trial.cfg["lr"]))
        for _, group in groupby(ordered, _other_keys):
            chart.add_line(arm_style(index), [(trial.cfg["lr"], trial.mean) for trial in group])
        for trial in ordered:
            style = arm_style(index) + " chosen" * (trial.cfg == arm.best_cfg)
            chart.add_dot(style, trial.cfg["lr"], trial.mean, f"{arm.name}, {config_text(trial.cfg)}")
    return chart


def on_common_ground(sweep: Sequence[SweepEntry]) -> list[SweepEntry]:
    """A mean over the first few seeds is moved by their luck, which the configs that had all seeds show."""
    most = max((len(trial.per_seed) for trial in sweep), default=0)
    whole = [trial.per_seed for trial in sweep if len(trial.per_seed) == most and trial.mean is not None]
    if not whole:
        return list(sweep)
    luck = np.mean(np.array(whole, float), axis=0)

    def moved(trial: SweepEntry) -> SweepEntry:
        shift = float(luck.mean() - luck[: len(trial.per_seed)].mean())
        return trial if trial.mean is None else trial.model_copy(update={"mean": trial.mean + shift})

    return [trial if len(trial.per_seed) == most else moved(trial) for trial in sweep]


def training_curves(arm: ArmOutcome) -> list[Points]:
    """They have a point for each epoch, so a single pass gives none."""
    return [list(enumerate(row, 1)) if len(row) > 1 else [] for row in arm.train_curves]


def validation_curves(arm: ArmOutcome) -> list[Points]:
    rows: Iterable[tuple[list[float], Values]] = zip_longest(
        arm.validation_epochs, arm.validation_curves, fillvalue=[]
    )
    return [list(zip(epochs or count(1), row, strict=False)) for epochs, row in rows]


def curve_chart(curves: Sequence[Sequence[Points]]) -> Chart | None:
    """`curves` is [arm][seed][point], each (epoch, value). A seed is faint, and the mean bold."""
    curves = [[row for row in arm if row] for arm in curves]
    points = [point for arm in curves for row in arm for point in _thinned(row)]
    if all(value is None for _, value in points):
        return None
    chart = _over_epochs([epoch for epoch, _ in points], _value_axis([[value for _, value in points]]))
    for index, arm in enumerate(curves):
        for row in arm:
            chart.add_line(f"{arm_style(index)} faint" + " crowded" * (len(arm) > 16), _thinned(row))
    for index, arm in enumerate(curves):
        rows = list(map(dict, arm))
        shown = _thinned(max(arm, key=len, default=[]))
        chart.add_line(arm_style(index), [(at, mean_of([row.get(at) for row in rows])) for at, _ in shown])
    return chart


def gap_chart(curves: Sequence[Sequence[Points]]) -> Chart | None:
    """Each idea minus the baseline, which comes first: the mean over the seeds, in its 95% Student band."""
    gaps = {arm_style(index): _gaps(curves[0], idea) for index, idea in enumerate(curves[1:], 1)}
    points = [point for gap in gaps.values() for point in gap]
    if not points:
        return None
    ends = [mean + side * half for _, mean, half in points for side in (-1, 1)]
    chart = _over_epochs([epoch for epoch, _, _ in points], axis_over([0, *ends], BOTTOM, TOP))
    chart.lines.append(("zero", [(LEFT, chart.y.at(0)), (RIGHT, chart.y.at(0))]))
    for style, gap in gaps.items():
        outline = [(e, mean + half) for e, mean, half in gap] + [
            (e, mean - half) for e, mean, half in gap[::-1]
        ]
        chart.bands.append((style, [(chart.x.at(x), chart.y.at(y)) for x, y in outline]))
        chart.add_line(style, [(epoch, mean) for epoch, mean, _ in gap])
    return chart


def _gaps(baseline: Sequence[Points], idea: Sequence[Points]) -> list[tuple[float, float, float]]:
    """(epoch, mean, half-width) where all whole pairs have values. The idea's curve is interpolated."""
    pairs = zip(baseline, idea, strict=False)
    whole = [
        np.array(row).T for pair in pairs if all(complete(v for _, v in row) for row in pair) for row in pair
    ]
    if not whole:
        return []
    first, last = max(row[0, 0] for row in whole), min(row[0, -1] for row in whole)
    epochs = _thinned([float(epoch) for epoch in whole[0][0] if first <= epoch <= last])
    with np.errstate(all="ignore"):
        values = np.array([np.interp(epochs, *row) for row in whole])
        columns = [complete(column) for column in (values[1::2] - values[::2]).T]
    return [
        (epoch, mean_of(diffs) or 0.0, half_width(diffs) if len(diffs) > 1 else 0.0)
        for epoch, diffs in zip(epochs, columns, strict=True)
        if diffs and max(map(abs, diffs)) < 1e150
    ]


def forest_chart(suite: SuiteReport) -> Chart:
    """Each task's mean gain with its interval, in percent of its baseline, and below them the overall one."""
    marks = []  # row, idea, gain, interval
    for index, idea in enumerate(suite.ideas):
        for row, task in enumerate(suite.tasks):
            c, mean = idea.overall.per_task[task.study], task.baseline.full.mean
            if c.delta_mean is not None and mean:
                unit = (100 if task.higher_is_better else -100) / abs(mean)
                marks.append((row, index, unit * c.delta_mean, [unit * end for end in c.ci95 or ()]))
        if (iqm := idea.overall.iqm).value is not None:
            marks.append((len(suite.tasks), index, 100 * iqm.value, [100 * end for end in iqm.ci95 or ()]))
    labels = [*(task.study for task in suite.tasks), "interquartile mean"]
    x = axis_over([0, *(value for *_, gain, ends in marks for value in (gain, *ends))], 140, RIGHT)
    y = Axis(len(labels) - 0.5, -0.5, TOP + len(labels) * (14 + 10 * len(suite.ideas)), TOP, False)
    cut = [label if len(label) <= _LONGEST_LABEL else f"{label[: _LONGEST_LABEL - 1]}…" for label in labels]
    rows = [(y.at(row), label) for row, label in enumerate(cut)]
    chart = Chart("gain over the baseline, %", x, x.ticks(most=5), y, rows=rows)
    chart.add_line("zero", [(0, y.low), (0, y.high)])
    for row, index, gain, ends in marks:
        style, place = arm_style(index + 1), row + (index + 1) / (len(suite.ideas) + 1) - 0.5
        chart.add_line(style, [(end, place) for end in ends])
        chart.dots.append(
            (style, x.at(gain), y.at(place), f"{suite.ideas[index].name}, {labels[row]}: {gain:+.3g}%")
        )
    return chart


def _over_epochs(epochs: Sequence[float], y: Axis) -> Chart:
    x = axis_over(epochs, LEFT, RIGHT)
    span = max(epochs) - min(epochs)
    whole = [(x.at(epoch), str(epoch)) for epoch in range(round(min(epochs)), round(max(epochs)) + 1)[:8]]
    on_epochs = span < 8 and all(epoch == round(epoch) for epoch in epochs)
    return Chart("epoch", x, whole if on_epochs else x.ticks(), y)


def _thinned(points: Sequence[Point]) -> Sequence[Point]:
    """Keeps the last."""
    return points[::-1][:: max(1, -(-len(points) // _MOST_POINTS))][::-1]


def arm_style(index: int) -> str:
    """The baseline's colour is its own; the ideas share five."""
    return f"arm{index and 1 + (index - 1) % 5}"


def _other_keys(trial: SweepEntry) -> str:
    return config_text({key: value for key, value in trial.cfg.items() if key != "lr"})


def _value_axis(rows: Iterable[Values]) -> Axis:
    return axis_over([value for row in rows for value in row if value is not None], BOTTOM, TOP, _LOG_FROM)
