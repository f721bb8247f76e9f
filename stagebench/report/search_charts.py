"""The charts of a search over ranges: the best so far by trial, and the trials against each key."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

from stagebench.grids import Range
from stagebench.statistics import best_index, mean_of
from stagebench.statistics.wording import config_text, figure

from .axes import Axis, axis_over, tick_label
from .charts import BOTTOM, LEFT, RIGHT, TOP, Chart, arm_style, on_common_ground
from .schema import BenchReport
from .tested_arms import ArmOutcome

_SHOWN = 0.9  # the share of an arm's trials that set the scale, so that a blow-up does not flatten the rest


def best_so_far(arms: Sequence[ArmOutcome], higher_is_better: bool) -> Chart | None:
    """On the seeds that every trial had. An idea that is only easier to tune leads early, and not late."""
    seeds = min((len(trial.per_seed) for arm in arms for trial in arm.sweep), default=0)

    def better(first: float | None, second: float | None) -> float | None:
        return (first, second)[best_index([first, second], higher_is_better)]

    lines = [list(accumulate((mean_of(t.per_seed[:seeds]) for t in arm.sweep), better)) for arm in arms]
    if (y := _axis_of_the_best(lines, higher_is_better)) is None:
        return None
    x = axis_over([1, max(map(len, lines))], LEFT, RIGHT)
    chart = Chart("trials", x, [tick for tick in x.ticks() if tick[1].isdecimal()], y)
    for index, line in enumerate(lines):
        steps = [(x.at(at + ahead), _height(y, best)) for at, best in enumerate(line, 1) for ahead in (0, 1)]
        chart.lines.append((arm_style(index), [step for step in steps[:-1] if TOP < step[1] < BOTTOM]))
    return chart


def by_key(arms: Sequence[ArmOutcome], bench: BenchReport) -> list[Chart]:
    """A chart for each key that varies. A trial that is off the scale is a hollow dot on the edge."""
    sweeps, values = [on_common_ground(arm.sweep) for arm in arms], dict[str, list[Any]]()
    for key, value in (item for sweep in sweeps for trial in sweep for item in trial.cfg.items()):
        values.setdefault(key, []).append(value)
    ranges = {key: each for of_arm in bench.protocol.ranges.values() for key, each in of_arm.items()}
    if (
        y := _axis_of_the_best([[t.mean for t in sweep] for sweep in sweeps], bench.higher_is_better)
    ) is None:
        return []
    charts = []
    for key in [key for key, tried in values.items() if any(value != tried[0] for value in tried)]:
        place, x, ticks = _key_axis(values[key], ranges.get(key))
        charts.append(chart := Chart(key, x, ticks, y))
        for index, arm in enumerate(arms):
            for trial in [trial for trial in sweeps[index] if key in trial.cfg]:
                height, is_off = (
                    _height(y, trial.mean),
                    trial.mean is None or not TOP <= y.at(trial.mean) <= BOTTOM,
                )
                style = arm_style(index) + " chosen" * (trial.cfg == arm.best_cfg) + " diverged" * is_off
                title = f"{arm.name}, {config_text(trial.cfg)}: {figure(trial.mean, 'diverged')}"
                chart.dots.append((style, x.at(place(trial.cfg[key])), height, title))
    return charts


def _axis_of_the_best(rows: Sequence[Sequence[float | None]], higher_is_better: bool) -> Axis | None:
    ranked = [sorted((v for v in row if v is not None), reverse=higher_is_better) for row in rows]
    shown = [value for row in ranked for value in row[: math.ceil(_SHOWN * len(row))]]
    return axis_over(shown, BOTTOM, TOP, log_from=6) if shown else None


def _height(y: Axis, value: float | None) -> float:
    return TOP if value is None else min(max(y.at(value), TOP), BOTTOM)


def _key_axis(
    values: Sequence[Any], searched: Range | None
) -> tuple[Callable[[Any], float], Axis, list[tuple[float, str]]]:
    """A value's place, the axis of the places, and its ticks. Listed values are evenly spaced."""
    are_numbers = all(isinstance(value, int | float) for value in values)
    if searched and are_numbers and all(math.isfinite(searched.place_of(value)) for value in values):
        places = [0, 1, *map(searched.place_of, values)]
        x, span = axis_over(places, LEFT, RIGHT), max(places) - min(places)
        marks = {searched.at(min(places) + span * k / 4, within=span / 40) for k in range(5)}
        return searched.place_of, x, [(x.at(searched.place_of(v)), tick_label(v)) for v in sorted(marks)]
    names = list(dict.fromkeys(map(str, sorted(values) if are_numbers else values)))
    x = axis_over([-0.3, len(names) - 0.7], LEFT, RIGHT)
    ticks = [(x.at(index), name[:9]) for index, name in enumerate(names)][:: math.ceil(len(names) / 5)]
    return lambda value: names.index(str(value)), x, ticks
