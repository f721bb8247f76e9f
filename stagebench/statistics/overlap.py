"""Comparisons over the folds of a cross-validation, which share their training rows.

Nadeau and Bengio's corrected t-test takes the variance of the mean of n differences to be their own variance
times 1/n + (test rows)/(training rows). With k folds, repeated or not, that ratio is 1/(k - 1).
"""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import NormalDist, stdev
from typing import NamedTuple

from stagebench_kernels.errors import InputError

from .across_tasks import AcrossTasks, Estimate, Task, check_size, overall_verdict, summary_estimates
from .comparison import Comparison, differences, holm, holm_levels, sign_test, wins_and_losses
from .power import ALPHA
from .summary import finite_or_none, mean_of
from .verdicts import BETTER, verdict_of

METHOD = "nadeau-bengio"
_LARGEST = 1e300  # so that no spread overflows


class _Test(NamedTuple):
    diffs: list[float]
    p_value: float
    error: float  # the mean's standard error, or 0 where the differences have no spread
    freedom: int

    def half_width(self, alpha: float) -> float | None:
        from scipy.special import stdtrit

        return finite_or_none(float(stdtrit(self.freedom, 1 - alpha / 2)) * self.error)


def compare_folds(family: Sequence[Task], folds: Sequence[float]) -> list[Comparison]:
    """`folds` has each one's k. Where there are several, the verdicts rest on Holm-corrected p."""
    tests = list(map(_test, family, folds))
    p_values = [test.p_value for test in tests]
    corrected = holm(p_values) if len(tests) > 1 else [None]
    return list(map(_comparison, family, tests, corrected, holm_levels(p_values, family[0].rule.alpha)))


def compare_folds_across(
    ideas: Sequence[Sequence[Task]], folds: Sequence[Sequence[float]]
) -> list[AcrossTasks]:
    """Takes each idea's tasks. The overall test is Stouffer's, on the tasks' corrected p.

    The estimates have no intervals, since drawing folds as if they were independent gives too narrow ones.
    """
    for tasks in ideas:
        check_size(len(tasks), sum(len(task.idea) for task in tasks))
    families = list(map(compare_folds, ideas, folds))
    scores = [sum(map(_z_score, ts, cs)) / math.sqrt(len(ts)) for ts, cs in zip(ideas, families, strict=True)]
    p_values = [math.erfc(abs(z) / math.sqrt(2)) for z in scores]
    found = []
    for tasks, family, z, p, p_holm in zip(ideas, families, scores, p_values, holm(p_values), strict=True):
        iqm, chance = (Estimate(estimate.value, None) for estimate in summary_estimates(tasks))
        per_task = {task.name: comparison for task, comparison in zip(tasks, family, strict=True)}
        verdict = overall_verdict(z if p_holm < ALPHA else 0.0, family)
        found.append(
            AcrossTasks(verdict, p, METHOD, p_holm if len(ideas) > 1 else None, iqm, chance, per_task)
        )
    return found


def _test(task: Task, folds: float) -> _Test:
    from scipy.special import stdtr  # only now, so that --help and bad input are answered at once

    diffs = differences(task.baseline, task.idea)
    if diffs is None or max(map(abs, diffs)) > _LARGEST:
        raise InputError("the folds' values are too large to subtract")
    # Rounds that repeat one another to the digit, as where a seed has no effect, count once.
    counts = Counter(zip(task.baseline, task.idea, diffs, strict=True))
    copies = math.gcd(*counts.values())
    copies = copies if len(diffs) // copies >= folds else 1
    distinct = [diff for (_, _, diff), count in counts.items() for _ in range(count // copies)]
    n, mean = len(distinct), mean_of(distinct) or 0.0
    if n < 2 or (spread := stdev(distinct)) <= 1e-9 * abs(mean):
        # Equal differences show only their sign, and that on the folds of one round.
        return _Test(diffs, sign_test(min(n, int(folds)) * (mean != 0), 0), 0.0, n - 1)
    error = spread * math.sqrt(1 / n + 1 / (folds - 1))
    return _Test(diffs, 2 * float(stdtr(n - 1, -abs(mean) / error)), error, n - 1)


def _comparison(task: Task, test: _Test, p_holm: float | None, level: float) -> Comparison:
    """`level` is the one at which this task's own p decides."""
    rule, delta, scale = task.rule, mean_of(test.diffs) or 0.0, abs(mean_of(task.baseline) or 0.0)
    stick, half, mde = (
        rule.yardstick(task.baseline, task.idea),
        test.half_width(level),
        test.half_width(ALPHA),
    )
    verdict = verdict_of(
        significant=(test.p_value if p_holm is None else p_holm) < rule.alpha,
        advantage=delta if rule.higher_is_better else -delta,
        within_margin=half is not None and abs(delta) + half <= rule.margin * stick.size,
    )
    return Comparison(
        delta_mean=delta,
        idea_wins=wins_and_losses(task.baseline, task.idea, rule.higher_is_better)[0],
        n_pairs=len(test.diffs),
        per_seed_diffs=list(test.diffs),
        p_value=test.p_value,
        mde=mde,
        mde_rel_pct=finite_or_none(100 * mde / scale) if mde is not None and scale else None,
        verdict=verdict,
        system_worked=verdict == BETTER,
        p_exact=None,
        ci95=(delta - half, delta + half) if half else None,
        seeds_needed=None,  # more rounds on the same rows settle nothing
        p_method=METHOD,  # type: ignore[arg-type]  # no report has it
        p_holm=p_holm,
        alpha=rule.alpha,
        margin=rule.margin,
        margin_size=finite_or_none(rule.margin * stick.size),
        margin_of=stick.kind,
    )


def _z_score(task: Task, comparison: Comparison) -> float:
    """Positive where the idea is better."""
    size, delta = -NormalDist().inv_cdf(max(comparison.p_value / 2, 1e-300)), comparison.delta_mean or 0.0
    return math.copysign(size, delta if task.rule.higher_is_better else -delta)
