"""On a ladder, the baseline at other budgets, from which an idea's compute multiplier is read.

Each is a run of its own, at the baseline's tuned config and with its schedule stretched to fit.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from stagebench.grids import first_config
from stagebench.runner.runs import Result, values_of
from stagebench.spec import Arm, StudySpec
from stagebench.statistics import Pair, Rule
from stagebench.statistics.across_widths import LONGER, SHORTER, SLACK, Point, Rung
from stagebench.tracks.track import Splits
from stagebench_kernels.errors import InputError


class Rescaled(NamedTuple):
    """The baseline under other names and numbers of steps, the nearest first."""

    shorter: Sequence[Arm] = ()
    longer: Sequence[Arm] = ()


def rescaled(study: StudySpec) -> Rescaled:
    """Takes a complete study. A longer budget ends where the text does."""
    if study.width is None:
        return Rescaled()
    if not study.steps or not isinstance(study.track.data, Splits):
        raise InputError("a ladder sees each token once, so its budget is in steps, not in epochs")
    baseline, rows = study.baseline, len(study.track.data.train[0])

    def windows(arm: Arm) -> int:
        return (arm.steps or study.steps or 0) * first_config(arm.grid).get("batch_size", study.batch_size)

    for arm in study.arms:
        if windows(arm) > rows:
            raise InputError(
                f"arm {arm.name!r} would train on {windows(arm):,} windows, but the text has {rows:,} at "
                f"this width, and a ladder sees each once: give it fewer steps"
            )
    own = baseline.steps or study.steps
    most = rows * own // windows(baseline)
    shorter, longer = (
        [
            replace(baseline, name=f"{baseline.name} ({steps} steps)", steps=steps)
            for steps in dict.fromkeys(min(math.ceil(own * factor), most) for factor in factors)
            if not own <= steps <= SLACK * own  # too near to give a slope
        ]
        for factors in (SHORTER, LONGER)
    )
    return Rescaled(shorter, longer)


def trace_baseline(
    offered: Rescaled,
    baseline: Sequence[Result],
    ideas: Sequence[tuple[Sequence[Result], Pair]],
    rule: Rule,
    train: Callable[[Sequence[Arm]], Sequence[list[Result]]],
) -> dict[Arm, list[Result]]:
    """One shorter budget gives the slope. Further ones follow until every idea's loss lies among them."""
    traced: dict[Arm, list[Result]] = {}
    wanted = list(offered.shorter[:1])
    while wanted:
        traced |= zip(wanted, train(wanted), strict=True)
        points = [_point(results) for results in (baseline, *traced.values())]
        lacks = [Rung(points, _point(results), rule, pair.withheld).lacks() for results, pair in ideas]
        wanted = [
            arm
            for arms, is_lacking in zip(offered, map(any, zip(*lacks, strict=True)), strict=True)
            for arm in [each for each in arms if each not in traced][:is_lacking]
        ]
    return traced


def flops_of(results: Sequence[Result]) -> float | None:
    """Of a run. One that diverged stopped early."""
    finished = [result for result in results if result.value is not None] or results
    counted = [flops for result in finished if (flops := result.costs.get("training_flops")) is not None]
    return fmean(counted) if counted else None


def _point(results: Sequence[Result]) -> Point:
    return Point(flops_of(results), values_of(results))
