"""Real cross-validation of two learners that are equally good: each sees one of the two useful features.

`python -m tests.compare.cross_validation` prints the rates that docs/compare.md gives.
"""

import numpy as np

from stagebench import permutation_test
from stagebench.statistics import Rule
from stagebench.statistics.across_tasks import Task
from stagebench.statistics.overlap import compare_folds


def least_squares(x, y, test):
    return test @ np.linalg.lstsq(x, y)[0]


def three_neighbours(x, y, test):
    return y[np.argsort(((test[:, None] - x) ** 2).sum(axis=2), axis=1)[:, :3]].mean(axis=1)


def fold_errors(rng, learner, folds, repeats, advantage=0.0, rows=100):
    """[2, repeats * folds] squared errors on a new table. `advantage` adds to the second feature's weight."""
    x = rng.normal(size=(2, rows, 5))
    y = x[0, :, 0] + (1 + advantage) * x[1, :, 0] + rng.normal(size=rows)
    errors = []
    for _ in range(repeats):
        parts = rng.permutation(rows) % folds
        for test in (parts == fold for fold in range(folds)):
            errors.append([np.mean((learner(own[~test], y[~test], own[test]) - y[test]) ** 2) for own in x])
    return np.transpose(errors)


def share_significant(learner, folds, repeats, advantage, tables=1000):
    """Without the correction and with it."""
    rng, found = np.random.default_rng(0), []
    for _ in range(tables):
        baseline, idea = fold_errors(rng, learner, folds, repeats, advantage).tolist()
        plain = permutation_test(np.subtract(idea, baseline), method="monte-carlo", resamples=2000)
        found.append([plain.p_value, compare_folds([Task("", baseline, idea, Rule())], [folds])[0].p_value])
    return np.mean(np.less(found, 0.05), axis=0)


if __name__ == "__main__":
    for learner in (least_squares, three_neighbours):
        for folds, repeats, advantage in ((10, 1, 0), (2, 5, 0), (5, 3, 0), (10, 10, 0), (10, 10, 0.5)):
            plain, corrected = share_significant(learner, folds, repeats, advantage)
            print(
                f"{learner.__name__}, {repeats} × {folds} folds, {advantage=}: {plain:.1%}, {corrected:.1%}"
            )
