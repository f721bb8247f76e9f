"""The geometry of the report's charts. The templates draw it as inline SVG, with no plotting library."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby, zip_longest

from stagebench.statistics import mean_of
from stagebench.statistics.summary import Values
from stagebench.statistics.wording import config_text, figure

from .axes import Axis, axis_over, tick_label
from .schema import SweepEntry
from .tested_arms import ArmOutcome

WIDTH, HEIGHT = 380, 230
LEFT, RIGHT, TOP, BOTTOM = 56, 370, 10, 192
_LOG_FROM = 6  # values that span this factor get a logarithmic axis


@dataclass(frozen=True)
class Chart:
    """It takes data, and holds pixels. A style is a list of CSS classes."""

    x_label: str
    x: Axis
    x_ticks: list[tuple[float, str]]
    y: Axis
    lines: list[tuple[str, list[tuple[float, float]]]] = field(default_factory=list)
    dots: list[tuple[str, float, float, str]] = field(default_factory=list)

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
    trials = [trial for arm in arms for trial in arm.sweep]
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
        ordered = sorted(arm.sweep, key=lambda trial: (_other_keys(trial), trial.cfg["lr"]))
        for _, group in groupby(ordered, _other_keys):
            chart.add_line(arm_style(index), [(trial.cfg["lr"], trial.mean) for trial in group])
        for trial in ordered:
            style = arm_style(index) + " chosen" * (trial.cfg == arm.best_cfg)
            chart.add_dot(style, trial.cfg["lr"], trial.mean, f"{arm.name}, {config_text(trial.cfg)}")
    return chart


def curve_chart(curves: Sequence[Sequence[Values]]) -> Chart | None:
    """`curves` is [arm][seed][epoch]. Each seed is a faint line, and their mean a bold one."""
    curves = [[row for row in arm if row] for arm in curves]
    rows = [row for arm in curves for row in arm]
    if all(value is None for row in rows for value in row):
        return None
    epochs = max(map(len, rows))
    x, stride = axis_over([1, epochs], LEFT, RIGHT), -(-epochs // 8)
    ticks = [(x.at(epoch), str(epoch)) for epoch in range(stride, epochs + 1, stride)]
    chart = Chart("epoch", x, ticks, _value_axis(rows))
    for index, arm in enumerate(curves):
        for row in arm:
            chart.add_line(f"{arm_style(index)} faint" + " crowded" * (len(arm) > 16), enumerate(row, 1))
    for index, arm in enumerate(curves):
        chart.add_line(arm_style(index), enumerate(map(mean_of, zip_longest(*arm)), 1))
    return chart


def arm_style(index: int) -> str:
    """The baseline's colour is its own; the ideas share five."""
    return f"arm{index and 1 + (index - 1) % 5}"


def _other_keys(trial: SweepEntry) -> str:
    return config_text({key: value for key, value in trial.cfg.items() if key != "lr"})


def _value_axis(rows: Iterable[Values]) -> Axis:
    return axis_over([value for row in rows for value in row if value is not None], BOTTOM, TOP, _LOG_FROM)
