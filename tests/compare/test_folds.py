"""The folds of a cross-validation share their training rows, and the test allows for that."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from stagebench.statistics import Rule
from stagebench.statistics.across_tasks import Task
from stagebench.statistics.overlap import compare_folds, compare_folds_across
from stagebench.statistics.verdicts import BETTER, WORSE
from tests.compare.cross_validation import fold_errors, least_squares
from tests.compare.runs import csv

ERRORS = fold_errors(np.random.default_rng(0), least_squares, folds=5, repeats=3)
ROWS = [(*divmod(i, 5), *pair) for i, pair in enumerate(ERRORS.T)]
LONG = [(r, f, arm, v) for r, f, *pair in ROWS for arm, v in zip(("baseline", "idea"), pair, strict=True)]


def reference(diffs, folds):
    error = np.std(diffs, ddof=1) * np.sqrt(1 / len(diffs) + 1 / (folds - 1))
    student = stats.t(len(diffs) - 1, np.mean(diffs), error)
    return 2 * min(student.cdf(0), student.sf(0)), *student.interval(0.95)


def task(errors, name=""):
    return Task(name, *np.asarray(errors).tolist(), Rule())


LAYOUTS = {
    "with repeats": [csv("repeat,fold,baseline,idea", ROWS)],
    "counted anew": [csv("fold,baseline,idea", [row[1:] for row in ROWS])],
    "counted through": [
        csv("fold,baseline,idea", [(i, *row[2:]) for i, row in enumerate(ROWS)]),
        "--folds 5",
    ],
    "scikit-learn's scores": [csv("baseline,idea", ERRORS.T), "--folds 5"],
    "long": [csv("seed,cv_fold,arm,err", LONG[::-1])],
    "Weka's names": [csv("Key_Run,Key_Fold,Key_Scheme,err", LONG)],
    "with an id of each run": [
        csv("run_id,rep,params.fold,arm,err", [(i, *row) for i, row in enumerate(LONG)])
    ],
    "caret": [csv("Resample,baseline,idea", [(f"Fold{f + 1}.Rep{r + 1}", *pair) for r, f, *pair in ROWS])],
    "tidymodels": [csv("id,id2,model,err", [(f"Repeat{r}", f"Fold{f}", *rest) for r, f, *rest in LONG])],
    "in the runs' names": [csv("Name,err", [(f"{a}_seed{r}_fold{f}", v) for r, f, a, v in LONG])],
    "a seed for each row": [
        csv("seed,fold,baseline,idea", [(i, *row[1:]) for i, row in enumerate(ROWS)]),
        "--seed-column seed",
    ],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_folds_get_the_corrected_test(command, layout):
    table, *flags = LAYOUTS[layout]
    _, out, err = command(table, " ".join([*flags, "--json --lower-is-better"]))
    assert "covers the folds alone" in err and "5-fold" in err
    found = json.loads(out)
    assert (found["p_value"], *found["ci95"]) == pytest.approx(reference(ERRORS[1] - ERRORS[0], 5))


@pytest.mark.parametrize(
    ("table", "flags", "message"),
    [
        (LAYOUTS["counted through"][0], "", "give --folds K"),
        (csv("split,baseline,idea", [row[1:] for row in ROWS[:5]]), "", "give --folds K"),
        (LAYOUTS["with repeats"][0], "--task-column fold", "they are no tasks"),
        (LAYOUTS["with repeats"][0], "--folds 1", "--folds must be above 1"),
    ],
    ids=["counted through", "random splits", "as tasks", "one"],
)
def test_an_overlap_that_the_table_does_not_show_is_asked_for(command, table, flags, message):
    status, out, err = command(table, f"{flags} --lower-is-better")
    assert (status, out) == (2, "") and message in err


def test_each_task_has_its_own_folds(command):
    rows = [("a", *row[1:]) for row in ROWS] + [("b", i % 3, *row[2:]) for i, row in enumerate(ROWS)]
    table = csv("dataset,fold,baseline_err,idea_err", rows)
    found = [each["p_value"] for each in json.loads(command(table, "--json")[1])["per_task"].values()]
    assert found == pytest.approx([reference(ERRORS[1] - ERRORS[0], k)[0] for k in (5, 3)])
    assert "3 or 5-fold" in command(table)[1]


def test_equal_learners_seldom_differ_and_a_better_one_wins():
    rng = np.random.default_rng(0)
    tasks = [task(fold_errors(rng, least_squares, 5, 4), str(i)) for i in range(200)]
    plain = [stats.ttest_rel(each.baseline, each.idea).pvalue < 0.05 for each in tasks]
    corrected = [compare_folds([each], [5])[0].p_value < 0.05 for each in tasks]
    assert np.mean(plain) > 0.25 and np.mean(corrected) < 0.08
    overall = [compare_folds_across([tasks[i : i + 4]], [[5] * 4])[0].p_value for i in range(0, 120, 4)]
    assert np.sum(np.less(overall, 0.05)) <= 4
    better = [task(fold_errors(rng, least_squares, 5, 4, advantage=1.5), name) for name in "ab"]
    assert compare_folds(better[:1], [5])[0].verdict == BETTER
    assert compare_folds_across([better], [[5, 5]])[0].verdict == "helps"


def test_copies_of_a_round_add_nothing():
    once, thrice = (compare_folds([task(np.tile(ERRORS[:, :5], n))], [5])[0] for n in (1, 3))
    assert thrice.p_value == pytest.approx(once.p_value)


@given(st.lists(st.tuples(*[st.integers(0, 4)] * 2), min_size=1, max_size=12), st.integers(2, 5))
def test_the_verdict_agrees_with_the_interval(pairs, folds):
    (found,) = compare_folds([task(np.transpose(pairs) / 10)], [folds])
    assert 0 < found.p_value <= 1
    assert (found.verdict in (BETTER, WORSE)) == (found.ci95 is not None and np.prod(found.ci95) > 0)
