"""The test over seeds and blocks of test rows, its interval, and the margin."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from stagebench.statistics import Pair, Rule, compare_family, doubts, look_at
from stagebench.statistics.across_tasks import Task, compare_across, overall_test
from stagebench.statistics.comparison import paired_test
from stagebench.statistics.power import default_pairs
from stagebench.statistics.verdicts import BETTER, NO_EFFECT, UNCLEAR, WORSE
from stagebench.statistics.wording import next_step, too_few_pairs

HIGHER = Rule(higher_is_better=True)


def table(random, of_seeds, of_rows, of_both, effect=0.0, seeds=8, blocks=20):
    """Differences by seed and block. The three sizes are what each noise adds to one seed's mean."""
    by_block = of_rows * random.normal(size=blocks) + of_both * random.normal(size=(seeds, blocks))
    return effect + of_seeds * random.normal(size=(seeds, 1)) + math.sqrt(blocks) * by_block


def pair_of(diffs, level=100.0):
    leave_outs = (diffs.sum(1, keepdims=True) - diffs) / (diffs.shape[1] - 1)
    return Pair([level] * len(diffs), (level + diffs.mean(1)).tolist(), leave_outs)


@pytest.mark.parametrize("blocks", [3, 6, 20])
@pytest.mark.parametrize("sizes", [(1, 0, 0), (0, 0, 1), (0, 1, 0.01), (0, 0.35, 1), (0, 1, 1), (1, 1, 0.3)])
def test_five_percent_of_null_studies_are_significant_whatever_the_noise(sizes, blocks):
    random = np.random.default_rng(0)
    found = [paired_test(pair_of(table(random, *sizes, blocks=blocks)), Rule())[0] for _ in range(600)]
    assert np.mean(np.less(found, 0.05)) < 0.05 + 2.5 * math.sqrt(0.05 * 0.95 / 600)


@pytest.mark.parametrize("sizes", [(1, 0, 0), (0, 1, 0.01), (0, 1, 1), (1, 1, 0.3)])
def test_an_effect_of_three_standard_errors_is_mostly_found(sizes):
    random = np.random.default_rng(0)
    effect = 3 * math.sqrt((sizes[0] ** 2 + sizes[2] ** 2) / 8 + sizes[1] ** 2)
    found = [paired_test(pair_of(table(random, *sizes, effect)), Rule())[0] for _ in range(300)]
    assert np.mean(np.less(found, 0.05)) > 0.65  # 0.85 if the noise were known


def test_where_only_the_rows_vary_it_is_students_test_on_the_blocks():
    blocks = np.random.default_rng(0).normal(0.3, 1, 20)
    [c] = compare_family([pair_of(np.tile(blocks, (8, 1)))], Rule())
    expected = stats.ttest_1samp(blocks, 0)
    assert (c.p_value, c.p_exact, c.p_method) == (pytest.approx(expected.pvalue), 2 / 256, "seeds-and-rows")
    assert c.ci95 == pytest.approx(expected.confidence_interval())
    assert "which more seeds cannot shrink" in next_step(c)


@settings(max_examples=150)
@given(
    st.integers(0, 9999), st.integers(1, 4), st.booleans(), st.sampled_from([0.01, 0.05]), st.integers(6, 22)
)
def test_the_interval_agrees_with_the_verdict(seed, ideas, shared, alpha, seeds):
    random = np.random.default_rng(seed)
    pairs = [pair_of(table(random, *random.random(3), random.normal(), seeds)) for _ in range(ideas)]
    for c in compare_family([pair if shared else pair[:2] for pair in pairs], Rule(alpha=alpha)):
        low, high = c.ci95 or (-math.inf, math.inf)
        assert (c.verdict == BETTER, c.verdict == WORSE) == (high < 0, low > 0)
        assert c.verdict != NO_EFFECT or c.ci95 is None or max(-low, high) <= c.margin_size


def test_no_seeds_are_promised_against_the_rows_noise_and_auto_stops():
    random = np.random.default_rng(1)
    diffs = table(random, 0.1, 3, 0.1)
    pair = pair_of(diffs - diffs.mean() + 1)
    [c] = compare_family([pair], Rule())
    assert (c.verdict, c.seeds_needed, c.limited_by_rows) == (UNCLEAR, None, True)
    assert look_at([pair], Rule()).clear and not look_at([pair_of(table(random, 9, 0, 1))], Rule()).clear


def test_one_diverged_run_does_not_turn_the_rows_luck_into_a_verdict():
    def verdict(effect, diverged):
        diffs = table(np.random.default_rng(0), 0.01, 1, 0.01, seeds=16)
        baseline, idea, leave_outs, _ = pair_of(diffs - diffs.mean() + effect)
        leave_outs[:diverged] = math.nan
        return compare_family([Pair(baseline, [None] * diverged + idea[diverged:], leave_outs)], Rule())[
            0
        ].verdict

    assert [verdict(0.5, 1), verdict(5, 1), verdict(0.5, 8), verdict(0.5, 16)] == [UNCLEAR, *[WORSE] * 3]


@pytest.mark.parametrize("copies", [False, True])
@pytest.mark.parametrize("sizes", [(1, 0, 0), (0.1, 1, 0.1)])
def test_a_suite_holds_its_level_also_where_its_tasks_share_their_luck(sizes, copies):
    def significant(seed, effect):
        random = np.random.default_rng(seed)
        first = table(random, *sizes, effect, seeds=6)
        tables = [
            first + table(random, 0.1, 0, 0, seeds=6) if copies else table(random, *sizes, effect, 6)
            for _ in "abc"
        ]
        tasks = [
            Task(str(n), *pair[:2], HIGHER, pair.leave_outs) for n, pair in enumerate(map(pair_of, tables))
        ]
        return overall_test(tasks, same_seeds=True)[1] < 0.05

    assert np.mean([significant(seed, 0) for seed in range(300)]) < 0.08
    assert np.mean([significant(seed, 3) for seed in range(40)]) > 0.65


def test_a_suite_s_intervals_cover_the_rows_and_a_withheld_task_adds_nothing():
    diffs = table(np.random.default_rng(0), 0.01, 1, 0.01)
    pair = pair_of(diffs - diffs.mean() + 0.5)
    [shared], [alone] = (
        compare_across([[Task("a", *pair[:2], HIGHER, rows)]], True) for rows in (pair[2], None)
    )
    assert shared.iqm.ci95[0] < 0 < alone.iqm.ci95[0] and (shared.verdict, alone.verdict) == (
        "inconclusive",
        "helps",
    )
    [withheld] = compare_across([[Task("a", *pair[:2], HIGHER, None, "learned_nothing")]], True)
    assert (withheld.verdict, withheld.p_value) == ("inconclusive", 1)


@pytest.mark.parametrize(
    ("baseline", "gain", "rule", "margin"),
    [
        (0.9725, 0.0094, HIGHER, 0.02 * 0.0275),
        (97.25, 0.94, HIGHER, 0.02 * 2.75),
        (2.4, -0.1, Rule(), 0.02 * 2.4),
        (0.05, 0.01, HIGHER, 0.02 * 0.05),
        (-300, 10, HIGHER, 6),
    ],
)
def test_a_gain_that_matters_is_not_called_no_effect(baseline, gain, rule, margin):
    idea = [baseline + gain * (1 + 1.8 * sign) for sign in (1, -1) * 4]
    [c] = compare_family([([baseline] * 8, idea)], rule)
    assert (c.verdict, c.margin_size) == (UNCLEAR, pytest.approx(margin))


@given(st.integers(1, 2000))
def test_the_default_seeds_are_the_fewest_from_eight_that_can_pass_the_correction(family):
    seeds = default_pairs(family)
    assert not too_few_pairs(seeds, family) and (seeds == 8 or too_few_pairs(seeds - 1, family))


def test_seeds_are_one_run_where_neither_arm_varies():
    assert doubts.one_run([0.3] * 8, [0.2, 0.2 + 1e-9] * 4)
    assert not doubts.one_run([0.3] * 8, [0.2, 0.21] * 4) and not doubts.one_run([0.3], [0.2])
