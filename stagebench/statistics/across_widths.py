"""An idea's compute multiplier at each width of a ladder, and its trend.

The baseline is trained at several budgets, and each seed's value is interpolated between them in log FLOPs.
A multiplier m is tested by pairing the idea with that baseline at m times the idea's FLOPs. The estimate is
the m at which the means agree, and the interval has those that the test does not reject.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from .comparison import Pair, Rule, holm, holm_levels, paired_leave_outs, paired_test, wins_and_losses
from .power import ALPHA
from .summary import Values, mean_of
from .verdicts import PRACTICAL, Withheld, verdict_of

MARGIN = 1.1  # the smallest multiplier that matters
SHORTER, LONGER = (1 / 2, 1 / 4, 1 / 8), (2, 4)  # the baseline's other budgets, as multiples of its own
SLACK = 1.15  # so far past the baseline's budgets, an estimate is extrapolated; an interval's end, twofold
_HALVINGS = 16  # of a bisection


class Point(NamedTuple):
    """An arm's compared runs at one budget."""

    flops: float | None  # of a run
    values: Values
    leave_outs: Sequence[Values] = ()


@dataclass(frozen=True)
class Rung:
    """One idea at one width. The baseline's first point is at the study's own budget."""

    baseline: Sequence[Point]
    idea: Point
    rule: Rule
    withheld: Withheld | None = None

    @property
    def curve(self) -> list[Point]:
        """The baseline's points without a diverged run, the cheapest first; or none, if they give no line."""
        whole = {point.flops: point for point in self.baseline[::-1] if _is_whole(point)}
        has_line = len(whole) > 1 and _is_whole(self.baseline[0]) and _is_whole(self.idea)
        return [whole[flops] for flops in sorted(filter(None, whole))] * has_line

    def pair_at(self, flops: float) -> Pair:
        curve = self.curve
        places = np.log([point.flops or 0 for point in curve])
        right = int(places.searchsorted(math.log(flops)).clip(1, len(curve) - 1))
        share = (math.log(flops) - places[right - 1]) / (places[right] - places[right - 1])

        def between(first: Values, second: Values) -> Values:
            mixed = (1 - share) * np.array(first, float) + share * np.array(second, float)
            return [value if math.isfinite(value) else None for value in mixed.tolist()]

        low, high = curve[right - 1 : right + 1]
        rows = [
            between(a, b) if a and b else [] for a, b in zip(low.leave_outs, high.leave_outs, strict=False)
        ]
        leave_outs = paired_leave_outs(rows, self.idea.leave_outs)
        return Pair(between(low.values, high.values), self.idea.values, leave_outs)

    def gain_at(self, flops: float) -> float:
        """Of the idea's mean, over the baseline's at so many FLOPs."""
        pair = self.pair_at(flops)
        difference = (mean_of(pair.idea) or 0.0) - (mean_of(pair.baseline) or 0.0)
        return difference if self.rule.higher_is_better else -difference

    def reach(self, factor: float) -> tuple[float, float]:
        return (self.curve[0].flops or 0) / factor, (self.curve[-1].flops or 0) * factor

    @property
    def own_flops(self) -> float:
        """The idea's, or the nearest at which the baseline is known."""
        return float(np.clip(self.idea.flops or 0, *self.reach(SLACK)))

    def matching_flops(self) -> float:
        """Where the baseline first draws level, going out from the idea's FLOPs. Else 0 or infinity."""
        near, (low, high) = self.own_flops, self.reach(SLACK)
        if not (gain := self.gain_at(near)):
            return near
        stops = [low, *(point.flops or 0 for point in self.curve), high]
        for far in (
            [stop for stop in stops if stop > near] if gain > 0 else [s for s in stops[::-1] if s < near]
        ):
            if (left := self.gain_at(far)) * gain <= 0:
                return near * (far / near) ** (gain / (gain - left))
            near, gain = far, left
        return math.inf if gain > 0 else 0.0

    def lacks(self) -> tuple[bool, bool]:
        """Whether the idea lies beyond the baseline's shortest budget, and beyond its longest."""
        if not self.curve or self.withheld:
            return False, False
        (low, high), needed = self.reach(SLACK), (self.matching_flops(), self.idea.flops or 0)
        return min(needed) < low, max(needed) > high


@dataclass(frozen=True)
class Multiplier:
    """The FLOPs that the baseline needs to match the idea, over the idea's. p is of its being 1.

    With a `bound`, the multiplier is "over" or "under" the value, where the baseline's budgets end.
    """

    value: float | None
    ci95: tuple[float, float] | None
    bound: Literal["over", "under"] | None
    verdict: Literal["helps", "harms", "no_effect", "inconclusive"]
    p_value: float
    p_holm: float | None


@dataclass(frozen=True)
class Trend:
    """The factor on the multiplier for each doubling of the width."""

    direction: Literal["growing", "shrinking", "unclear"]
    factor: float
    ci95: tuple[float, float]


@dataclass(frozen=True)
class AcrossWidths:
    """The verdict and the multiplier are the widest rung's, since that is nearest to a large model."""

    verdict: Literal["helps", "harms", "no_effect", "inconclusive"]
    multiplier: float | None
    ci95: tuple[float, float] | None
    trend: Trend | None
    per_width: list[Multiplier]


def compare_widths(widths: Sequence[float], rungs: Sequence[Sequence[Rung]]) -> list[AcrossWidths]:
    """Takes each width's ideas, and returns one for each idea."""
    by_idea = map(list, zip(*map(multipliers, rungs), strict=True))
    return [
        AcrossWidths(found[-1].verdict, found[-1].value, found[-1].ci95, _trend(widths, found), found)
        for found in by_idea
    ]


def multipliers(ideas: Sequence[Rung]) -> list[Multiplier]:
    """At one width. Several ideas are Holm-corrected."""
    pairs = [
        rung.pair_at(rung.own_flops) if rung.curve else Pair(rung.baseline[0].values, rung.idea.values)
        for rung in ideas
    ]
    p_values = [paired_test(pair, rung.rule)[0] for pair, rung in zip(pairs, ideas, strict=True)]
    corrected = holm(p_values) if len(ideas) > 1 else [None]
    return list(map(_multiplier, ideas, pairs, p_values, corrected, holm_levels(p_values, ALPHA)))


def _multiplier(rung: Rung, pair: Pair, p_value: float, p_holm: float | None, level: float) -> Multiplier:
    value = ends = None
    bound: Literal["over", "under"] | None = None
    significant = (p_value if p_holm is None else p_holm) < ALPHA and not rung.withheld
    if rung.curve and (flops := rung.idea.flops) and not rung.withheld:
        advantage, needed = rung.gain_at(rung.own_flops), rung.matching_flops()
        # An idea that costs more than the longest budget has not won by beating that.
        significant &= (flops - rung.own_flops) * advantage <= 0
        if 0 < needed < math.inf:
            value, ends = needed / flops, _interval(rung, needed, level)
        else:
            value, bound = rung.reach(1)[needed > 0] / flops, "over" if needed else "under"
    else:
        wins, losses = wins_and_losses(pair.baseline, pair.idea, rung.rule.higher_is_better)
        advantage = wins - losses
    within_margin = ends is not None and ends[0] >= 1 / MARGIN and ends[1] <= MARGIN
    verdict = PRACTICAL[verdict_of(significant, advantage, within_margin)]
    return Multiplier(value, ends, bound, verdict, p_value, p_holm)  # type: ignore[arg-type]


def _interval(rung: Rung, estimate: float, level: float) -> tuple[float, float] | None:
    def is_rejected(flops: float) -> bool:
        return paired_test(rung.pair_at(flops), rung.rule)[0] < level

    own, stops = rung.own_flops, sorted([*rung.reach(2), rung.own_flops, *(p.flops or 0 for p in rung.curve)])
    if rung.gain_at(own) == 0 and rung.pair_at(own).baseline == list(rung.idea.values):
        return 1.0, 1.0  # the same runs
    ends = [
        _edge(is_rejected, estimate, [stop for stop in stops[::-1] if stop < estimate]),
        _edge(is_rejected, estimate, [stop for stop in stops if stop > estimate]),
    ]
    low, high = (end and end / (rung.idea.flops or 1) for end in ends)
    return None if low is None or high is None else (low, high)


def _edge(is_rejected: Callable[[float], bool], inside: float, stops: Sequence[float]) -> float | None:
    """Between `inside` and the first of the stops that is rejected."""
    if (outside := next(filter(is_rejected, stops), None)) is None:
        return None
    for _ in range(_HALVINGS):
        middle = math.sqrt(inside * outside)
        inside, outside = (inside, middle) if is_rejected(middle) else (middle, outside)
    return inside


def _trend(widths: Sequence[float], found: Sequence[Multiplier]) -> Trend | None:
    """The least-squares slope in logarithms. Each width adds its interval's half-width, in quadrature."""
    known = [(width, m.value, *m.ci95) for width, m in zip(widths, found, strict=True) if m.value and m.ci95]
    if len(known) < 2:
        return None
    places, values, lows, highs = np.log2(known).T
    weights = (places - places.mean()) / np.sum((places - places.mean()) ** 2)
    slope, half = float(weights @ values), float(np.linalg.norm(weights * (highs - lows) / 2))
    direction = "unclear" if abs(slope) <= half else "growing" if slope > 0 else "shrinking"
    return Trend(direction, 2**slope, (2 ** (slope - half), 2 ** (slope + half)))  # type: ignore[arg-type]


def _is_whole(point: Point) -> bool:
    return bool(point.flops) and mean_of(point.values) is not None
