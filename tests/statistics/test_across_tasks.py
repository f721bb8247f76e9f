import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from stagebench.statistics import Rule, doubts
from stagebench.statistics.across_tasks import Task, compare_across
from stagebench.statistics.aggregates import interquartile_mean, probability_of_improvement, stratified_draws
from stagebench.statistics.wording import overall_phrase

HIGHER = Rule(higher_is_better=True)
scores = st.integers(0, 9).map(float)


def tasks_of(*effects, seeds=8, noise=0.1, seed=0):
    random = np.random.default_rng(seed)
    values = 10 + noise * random.standard_normal((len(effects), 2, seeds))
    return [Task(f"t{n}", list(b), list(i + effects[n]), HIGHER) for n, (b, i) in enumerate(values)]


@given(st.lists(st.tuples(scores, scores), min_size=1, max_size=20))
@settings(max_examples=25, deadline=None)
def test_the_aggregates_are_the_trimmed_mean_and_the_mann_whitney_share_also_when_resampled(pairs):
    baseline, idea = np.array(pairs).T
    [drawn] = next(stratified_draws([len(pairs)]))
    for weights in (np.ones(len(pairs), int), drawn[0]):
        b, i = np.repeat(baseline, weights), np.repeat(idea, weights)
        assert interquartile_mean(idea, weights[None]) == pytest.approx(stats.trim_mean(i, 0.25))
        share = stats.mannwhitneyu(i, b, method="asymptotic").statistic / len(pairs) ** 2
        assert probability_of_improvement(baseline, idea, weights[None]) == pytest.approx(share)


def test_the_figures_of_a_small_suite():
    accuracy = Task("a", [1.0, 2.0, 3.0, 2.0], [2.0, 2.0, 5.0, 1.0], HIGHER)  # gains 0.5, 0, 1, -0.5
    loss = Task("b", [100.0] * 4, [90.0, 80.0, 70.0, 60.0], Rule())  # gains 0.1 to 0.4
    [overall] = compare_across([[accuracy, loss]])
    assert overall.iqm.value == pytest.approx(0.25)
    assert overall.probability_of_improvement.value == pytest.approx((8.5 / 16 + 1) / 2)
    assert overall.iqm.ci95[0] < 0.25 < overall.iqm.ci95[1]
    z = np.concatenate([np.array([1, 0, 2, -1]) / 1.5**0.5, np.array([1, 2, 3, 4]) / 7.5**0.5])
    sums = np.abs(np.array(list(itertools.product([1, -1], repeat=8))) @ z)
    assert overall.p_value == np.mean(sums >= z.sum() - 1e-9)


@pytest.mark.parametrize("factor", [1e-200, -1.0, 1e200])
def test_a_task_s_unit_and_direction_change_nothing(factor):
    first, second = tasks_of(0.05, 0.03)
    arms = ([factor * value for value in arm] for arm in (second.baseline, second.idea))
    [plain], [scaled] = (compare_across([[first, t]]) for t in (second, Task("t1", *arms, Rule(factor > 0))))
    assert (scaled.p_value, scaled.iqm.value) == (plain.p_value, pytest.approx(plain.iqm.value))


@pytest.mark.parametrize(
    ("effects", "verdict"),
    [
        ((1, 1, 0), "helps"),
        ((-1, -1, 0), "harms"),
        ((1, 1, 1, -1), "mixed"),
        ((1, -1), "mixed"),
        ((0, 0, 0), "no_effect"),
        ((0, 0, 0, 0, 0, -1), "inconclusive"),
    ],
)
def test_verdicts_name_every_harm(effects, verdict):
    noise = np.linspace(10, 10.2, 8)  # reversed, it leaves the mean alone
    tasks = [Task(f"t{n}", noise, noise[::-1] + effect, HIGHER) for n, effect in enumerate(effects)]
    [overall] = compare_across([tasks])
    assert overall.verdict == verdict
    harmed = ", ".join(f"t{n}" for n, effect in enumerate(effects) if effect < 0)
    assert (f"worse on {harmed}" in overall_phrase(overall, "it")) == bool(harmed)


def test_a_diverged_run_loses_its_pair_and_ideas_are_corrected():
    tasks = [Task(name, [1.0] * 8, [None] * 8, Rule()) for name in "ab"]
    broken, other = compare_across([tasks, tasks_of(0, 0)])
    assert (broken.verdict, broken.iqm.value, broken.probability_of_improvement.value) == ("harms", None, 0)
    assert broken.p_holm == 2 * broken.p_value == 4 / 2**16 and other.p_holm == other.p_value


def test_one_run_a_task_is_a_sign_test_without_intervals():
    [overall] = compare_across([[Task(str(n), [1.0], [2.0 + n], HIGHER) for n in range(7)]])
    assert (overall.verdict, overall.p_value, overall.iqm.ci95) == ("helps", 2 / 128, None)


def test_a_baseline_of_zero_has_no_relative_gain():
    [overall] = compare_across([[Task("a", [0.0] * 6, [1.0] * 6, HIGHER), *tasks_of(1, 1, 1, 1)]])
    assert (overall.verdict, overall.iqm.value) == ("helps", None)


def test_copies_of_a_task_are_noticed():
    assert doubts.correlated_tasks(tasks_of(0.05) * 3)
    assert sum(bool(doubts.correlated_tasks(tasks_of(0, 1, 2, seed=seed))) for seed in range(100)) <= 4


@pytest.mark.parametrize(
    ("baseline", "idea", "higher", "wide"),
    [(0.994, 1, True, True), (99.4, 100, True, True), (0.9, 0.91, True, False), (0.994, 1, False, False)],
)
def test_wide_margin(baseline, idea, higher, wide):
    assert bool(doubts.wide_margin([baseline] * 3, [idea] * 3, higher, 0.05)) == wide


@pytest.mark.parametrize(
    ("curve", "improving"),
    [
        ([3, 2, 1.5], True),
        ([1 + 1 / (1 + t / 20) for t in range(40)], True),
        ([1 + 0.5**t for t in range(12)], False),  # its best epoch is the last, too
        ([2, 1, 1.2, 1.5, 1.9, 1.8, 1.6, 1.4], False),
        ([1], True),
    ],
)
def test_still_improving(curve, improving):
    steps = range(1, len(curve) + 1)
    assert bool(doubts.still_improving("it", steps, curve, False, 0.05)) == improving
    assert bool(doubts.still_improving("it", steps, [-value for value in curve], True, 0.05)) == improving
