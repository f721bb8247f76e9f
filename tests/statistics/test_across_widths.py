"""Compute multipliers, on losses that fall by a fixed amount for each doubling of the FLOPs."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stagebench.statistics import Rule
from stagebench.statistics.across_widths import Point, Rung, compare_widths, multipliers


def rung(multiplier, cost=1.0, noise=0.004, budgets=(1, 0.5, 2, 4), seed=0, higher=False):
    rng, sign = np.random.default_rng(seed), -1 if higher else 1

    def point(flops, worth):
        return Point(flops, (sign * (2 - 0.1 * math.log2(worth) + rng.normal(0, noise, 8))).tolist())

    return Rung([point(each, each) for each in budgets], point(cost, cost * multiplier), Rule(higher))


@settings(max_examples=20)
@given(st.floats(0.7, 2.5), st.floats(0.8, 1.5), st.booleans())
def test_the_multiplier_is_found_whatever_the_idea_costs(multiplier, cost, higher):
    [found] = multipliers([rung(multiplier, cost, noise=1e-5, higher=higher)])
    assert found.value == pytest.approx(multiplier, rel=1e-3) and found.ci95[0] < found.value < found.ci95[1]


def test_the_interval_covers_and_a_null_idea_seldom_gets_a_verdict():
    found = [multipliers([rung(1, seed=seed)])[0] for seed in range(60)]
    missed = [not each.ci95[0] <= 1 <= each.ci95[1] for each in found]
    assert sum(missed) <= 7 and missed == [each.verdict in ("helps", "harms") for each in found]


@pytest.mark.parametrize(
    ("arguments", "verdict", "bound"),
    [
        ({"multiplier": 1.5}, "helps", None),
        ({"multiplier": 0.8, "cost": 2}, "harms", None),  # a lower loss, but not for its price
        ({"multiplier": 1}, "no_effect", None),
        ({"multiplier": 1, "noise": 0.05}, "inconclusive", None),
        ({"multiplier": 9}, "helps", "over"),
        ({"multiplier": 0.1}, "harms", "under"),
        ({"multiplier": 0.9, "cost": 9}, "inconclusive", "over"),  # beyond what the baseline was given
    ],
)
def test_verdicts_and_bounds(arguments, verdict, bound):
    [found] = multipliers([rung(**arguments)])
    assert (found.verdict, found.bound) == (verdict, bound)


def test_an_idea_that_diverges_harms_without_a_multiplier():
    [found] = multipliers([Rung(rung(1).baseline, Point(1, [None] * 8), Rule())])
    assert (found.verdict, found.value) == ("harms", None)


@pytest.mark.parametrize(
    ("by_width", "direction"), [((1, 1.4, 2), "growing"), ((2, 1.4, 1), "shrinking"), ((1.4,) * 3, "unclear")]
)
def test_the_verdict_is_the_widest_models_and_the_trend_is_named(by_width, direction):
    [overall] = compare_widths([16, 32, 64], [[rung(each, seed=seed)] for seed, each in enumerate(by_width)])
    assert overall.trend.direction == direction and (overall.verdict == "helps") == (by_width[-1] > 1)
    assert overall.trend.factor == pytest.approx((by_width[-1] / by_width[0]) ** 0.5, rel=0.04)
