import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from stagebench import permutation_test
from stagebench.statistics import (
    LOOKS,
    Pair,
    Rule,
    best_index,
    compare_family,
    look_at,
    rule_at_look,
)
from stagebench.statistics.comparison import holm, sign_test
from stagebench.statistics.interval import interval
from stagebench.statistics.power import half_width, seeds_needed
from stagebench.statistics.verdicts import BETTER, NO_EFFECT, UNCLEAR, WORSE, headline_fields
from tests.statistics.references import REFERENCES, STAGE2


def compare_pair(baseline, idea, rule):
    return compare_family([(baseline, idea)], rule)[0]


@pytest.mark.parametrize("name", REFERENCES)
def test_the_reference_figures_follow_from_their_per_seed_values(name):
    reference = REFERENCES[name]
    c = compare_pair(reference.baseline, reference.idea, STAGE2)
    assert (c.p_value, c.p_exact, c.idea_wins) == (reference.p_value, reference.flips / 256, reference.wins)
    assert c.verdict == reference.verdict
    assert tuple(headline_fields(c.verdict, reference.confirmed).values()) == reference.headline
    if reference.mde is not None:
        assert c.mde == pytest.approx(reference.mde, rel=1e-12, abs=0)
        # One report's percentage is 6e-9 away from what its own mde and mean give.
        assert c.mde_rel_pct == pytest.approx(reference.mde_rel_pct, rel=1e-8)


@pytest.mark.parametrize(("alpha", "t"), [(0.05, 2.365), (0.02, 2.998), (0.01, 3.499)])
def test_students_t_has_three_decimals(alpha, t):
    diffs = np.arange(8.0)
    assert half_width(diffs, alpha) == pytest.approx(t * stats.sem(diffs), rel=1e-12)


def test_very_many_pairs_agree_with_students_test():
    baseline, idea = np.random.default_rng(0).normal(size=(2, 10_003))
    found, expected = compare_pair(baseline, idea, Rule()), stats.ttest_rel(idea, baseline)
    assert found.p_value == pytest.approx(expected.pvalue, abs=0.01)
    assert found.ci95 == pytest.approx(expected.confidence_interval(), abs=0.05 * found.mde)


def test_direction_and_margin_decide_the_verdict():
    baseline = np.linspace(0.9, 1.1, 8)
    assert compare_pair(baseline, baseline + 0.01, Rule()).verdict == WORSE
    assert compare_pair(baseline, baseline + 0.01, Rule(higher_is_better=True)).verdict == BETTER
    noisy = baseline + 0.03 * np.array([1, -1] * 4)
    assert compare_pair(-baseline, -noisy, Rule(margin=0.05)).verdict == NO_EFFECT
    assert compare_pair(baseline, noisy, Rule()).verdict == UNCLEAR


def test_figures_that_do_not_exist_are_none():
    one = compare_pair([1.0], [0.5], Rule())
    assert (one.p_value, one.mde, one.ci95, one.seeds_needed, one.verdict) == (1, None, None, None, UNCLEAR)
    around_zero = compare_pair([1, -1] * 4, [2, 0.5] * 4, Rule())
    assert (around_zero.mde_rel_pct, around_zero.seeds_needed, around_zero.verdict) == (None, None, WORSE)


@pytest.mark.parametrize("diverged", [None, math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_diverged_run_loses_its_pair(diverged, sign):
    c = compare_pair([0.0] * 8, [sign] * 7 + [diverged], Rule(higher_is_better=sign > 0, p_method="stage2"))
    assert (c.idea_wins, c.n_pairs, c.p_value, c.p_method, c.verdict) == (7, 8, 18 / 256, "sign", UNCLEAR)
    assert c.per_seed_diffs == [sign] * 7 + [None]
    assert {c.delta_mean, c.mde, c.mde_rel_pct, c.p_exact, c.ci95, c.seeds_needed} == {None}


def test_whole_arms_that_diverge():
    assert compare_pair([1] * 8, [None] * 8, Rule()).verdict == WORSE
    assert compare_pair([None] * 8, [1] * 8, Rule()).verdict == BETTER
    assert compare_pair([None] * 8, [None] * 8, Rule()).verdict == UNCLEAR
    assert best_index([None, 3.0, 2.0, 2.0], higher_is_better=False) == 2
    assert best_index([math.inf, -3.0], higher_is_better=True) == 1


@given(st.integers(0, 12), st.integers(1, 12))
def test_the_sign_test_is_the_permutation_test_on_signs(wins, losses):
    assert sign_test(wins, losses) == permutation_test([1] * wins + [-1] * losses).p_value


def test_holm_steps_down_and_can_take_a_win_away():
    assert holm([0.04, 0.01, 0.03, 0.9]) == pytest.approx([0.09, 0.04, 0.09, 0.9])
    baseline, better = [1.0] * 6, [0.9] * 6
    assert compare_family([(baseline, better)], Rule())[0].verdict == BETTER
    first, _ = compare_family([(baseline, better), (baseline, baseline)], Rule())
    assert (first.p_value, first.p_holm) == (1 / 32, 1 / 16)
    assert (first.verdict, first.system_worked) == (UNCLEAR, False)


@settings(max_examples=60)
@given(st.sampled_from([6, 7, 8, 13, 20, 21, 27, 41, 64]), st.integers(0, 999), st.sampled_from([0, 1, 9]))
def test_the_interval_ends_where_the_test_starts_to_reject(n, seed, decimals):
    d = np.random.default_rng(seed).normal(0.4, 1, n).round(decimals)
    low, high = interval(d.tolist())
    p = permutation_test(d - np.array([[low - 1e-7], [low], [high], [high + 1e-7], [0]])).p_value
    assert (p >= 0.05).tolist() == [False, True, True, False, low <= 1e-12 and high >= -1e-12]


@pytest.mark.parametrize("d", [np.sin(np.arange(34)), [-1] * 12 + [1] * 22, [0] * 30 + [1] * 4])
def test_the_interval_of_many_pairs_is_within_its_tolerance(d):
    low, high = interval(list(d))
    step = 4e-5 * np.ptp(d)
    p = permutation_test(d - np.array([[low - step], [low], [high], [high + step]])).p_value
    assert (p >= 0.05).tolist() == [False, True, True, False]


def test_the_compiled_interval_is_the_plain_one(monkeypatch):
    d = np.random.default_rng(0).normal(0.4, 1, 300).tolist()
    plain = interval(d)
    monkeypatch.setattr("stagebench.statistics.interval.WORTH_NUMBA", 0)
    assert interval(d) == pytest.approx(plain, rel=1e-12)


@pytest.mark.parametrize("n", [6, 30, 50])
def test_equal_differences_give_an_interval_of_one_point(n):
    assert interval([0.3] * n) == pytest.approx((0.3, 0.3))
    assert interval([0.0] * n) == (0, 0)


@pytest.mark.parametrize(
    ("n", "rate", "trials"), [(6, 62 / 64, 3000), (8, 244 / 256, 3000), (22, 0.95, 600), (44, 0.95, 300)]
)
def test_intervals_cover_at_their_rate_under_heavy_tails(n, rate, trials):
    ends = np.array([interval(d) for d in 2 + np.random.default_rng(n).standard_t(2, (trials, n))])
    covered = np.mean((ends[:, 0] <= 2) & (ends[:, 1] >= 2))
    assert abs(covered - rate) < 3 * math.sqrt(rate * (1 - rate) / trials)


@pytest.mark.parametrize("effect", [0.3, 0.6, 1.0])
def test_seeds_needed_give_80_percent_power(effect):
    n = seeds_needed([-math.sqrt(0.5), math.sqrt(0.5)], effect)
    p = permutation_test(np.random.default_rng(0).normal(effect, 1, (3000, n)), resamples=2000).p_value
    assert 0.77 < np.mean(p < 0.05) < 0.86


def test_seeds_needed_are_never_fewer_than_the_test_can_use():
    assert seeds_needed([1.0, 1.0], 0.1) == seeds_needed([1.0, 1.001], 0.1) == 6


def is_clear(baseline, ideas, rule):
    return look_at([Pair(baseline, idea) for idea in ideas], rule).clear


def staged(baseline, idea, rule):
    n = next(n for n in LOOKS if n == max(LOOKS) or is_clear(baseline[:n], [idea[:n]], rule))
    return n, compare_pair(baseline[:n], idea[:n], rule_at_look(rule, n)).verdict


def test_the_looks_share_one_error_rate():
    assert sum(LOOKS.values()) == pytest.approx(0.05)
    d = np.random.default_rng(0).laplace(size=(2000, 64))
    p = np.array([permutation_test(d[:, :n], method="monte-carlo", resamples=4000).p_value for n in LOOKS])
    assert np.mean((p < np.array(list(LOOKS.values()))[:, None]).any(axis=0)) < 0.05
    assert np.mean((p < 0.05).any(axis=0)) > 0.1  # what looking four times at 5% would cost


def test_staged_seeds_stop_as_soon_as_the_verdict_is_clear():
    baseline, noise = np.ones(64), np.tile([1.0, -1.0], 32)
    assert staged(baseline, baseline - 0.3 + 0.1 * noise, Rule()) == (8, BETTER)
    assert staged(baseline, baseline + 0.01 * noise, Rule()) == (8, NO_EFFECT)
    # Inside the margin by the 95% interval of eight seeds, but not by that look's own level.
    assert staged(baseline, baseline + 0.02 * noise, Rule()) == (16, NO_EFFECT)
    assert staged(baseline, baseline + noise, Rule()) == (64, UNCLEAR)
    assert not is_clear(baseline[:8], [baseline[:8] - 0.3, baseline[:8] + noise[:8]], Rule())


def test_a_spread_beyond_the_largest_float_leaves_the_verdict_open():
    c = compare_pair([0.0, 0.0], [1.7e308, -1.7e308], Rule())
    assert (c.delta_mean, c.p_value, c.mde, c.verdict) == (0, 1, None, UNCLEAR)
