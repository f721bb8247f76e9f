"""One verdict on an idea from several tasks, whose metrics may differ in unit and direction."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from stagebench_kernels.errors import InputError
from stagebench_kernels.permutation import plain_test

from .aggregates import interquartile_mean, probability_of_improvement, stratified_draws
from .comparison import MOST_PAIRS, Comparison, Pair, Rule, compare_family, holm
from .noise import noise_of
from .power import ALPHA
from .summary import Values, as_losses, finite_or_none
from .verdicts import BETTER, NO_EFFECT, WORSE, Withheld

Overall = Literal["helps", "harms", "mixed", "no_effect", "inconclusive"]
MOST_TASKS = 2_000
_SHARED_NOISE_LEVEL = 0.01
_DRAWS_A_SHIFT = 10  # of the seeds, for each draw of the test rows' luck


@dataclass(frozen=True)
class Task:
    """One idea's values on one task, paired with the baseline's by position. The last two are a `Pair`'s."""

    name: str
    baseline: Values
    idea: Values
    rule: Rule
    leave_outs: np.ndarray | None = None
    withheld: Withheld | None = None

    @property
    def pair(self) -> Pair:
        return Pair(self.baseline, self.idea, self.leave_outs, self.withheld)


@dataclass(frozen=True)
class Estimate:
    value: float | None
    ci95: tuple[float, float] | None


@dataclass(frozen=True)
class AcrossTasks:
    """The verdict holds `p_holm`, which corrects for several ideas, or without it `p_value`, to alpha."""

    verdict: Overall
    p_value: float
    p_method: str
    p_holm: float | None
    iqm: Estimate  # of the idea's gain on each seed, as a share of |that task's baseline mean|
    probability_of_improvement: Estimate
    per_task: dict[str, Comparison]  # Holm-corrected among the tasks

    def tasks_with(self, verdict: str) -> list[str]:
        return [name for name, comparison in self.per_task.items() if comparison.verdict == verdict]


def compare_across(ideas: Sequence[Sequence[Task]], same_seeds: bool = False) -> list[AcrossTasks]:
    """Takes each idea's tasks.

    With `same_seeds` every task has them, in one order. The test then allows for a seed or a block of test
    rows whose luck several tasks share. Without, it takes the tasks' noise to be independent.
    """
    for tasks in ideas:
        check_size(len(tasks), sum(len(task.idea) for task in tasks))
    families = [compare_family([t.pair for t in ts], [t.rule for t in ts]) for ts in ideas]
    tests = [overall_test(tasks, same_seeds) for tasks in ideas]
    corrected = holm([p for _, p, _ in tests])
    return [
        AcrossTasks(
            overall_verdict(gain if p_holm < tasks[0].rule.alpha else 0.0, family),
            p,
            method,
            p_holm if len(ideas) > 1 else None,
            *summary_estimates(tasks),
            per_task={task.name: comparison for task, comparison in zip(tasks, family, strict=True)},
        )
        for tasks, family, (gain, p, method), p_holm in zip(ideas, families, tests, corrected, strict=True)
    ]


def overall_test(tasks: Sequence[Task], same_seeds: bool) -> tuple[float, float, str]:
    """The overall gain, its p and the method. A task that gives no verdict adds nothing."""
    # Each task weighs the same, however many seeds it has.
    test = plain_test(np.concatenate([_standardised(t) * (not t.withheld) / len(t.idea) for t in tasks]))
    judged = [task for task in tasks if not task.withheld]
    if not same_seeds or not judged:
        return test.statistic, test.p_value, test.method
    gain, p = _test_of_sums(judged)
    has_rows = any(task.leave_outs is not None for task in judged)
    p = max(test.p_value, p if gain * test.statistic > 0 else 1.0)
    return test.statistic, p, "seeds-and-rows" if has_rows else test.method


def _test_of_sums(tasks: Sequence[Task]) -> tuple[float, float]:
    """Student's test of each seed's gain, summed over the tasks. Their blocks are summed in the same way."""
    if len(tasks[0].idea) < 2:
        return 0.0, 1.0
    weighed = list(map(_weighed, tasks))
    sums, parts = np.sum([gains for gains, _ in weighed], axis=0), [part for _, part in weighed if part.any()]
    deviations = blocks = None
    if parts:
        scored, most = min(map(len, parts)), max(part.shape[1] for part in parts)
        deviations = np.sum([np.pad(part[:scored], ((0, 0), (0, most - part.shape[1]))) for part in parts], 0)
        sizes = [float(np.mean(np.sum(part**2, axis=1))) for part in parts]
        blocks = 1 + 1 / float(np.average([1 / (part.shape[1] - 1) for part in parts], weights=sizes))
    mean = float(np.mean(sums))
    return mean, noise_of(sums.tolist(), deviations, blocks).p_value(mean)


def _weighed(task: Task) -> tuple[np.ndarray, np.ndarray]:
    """The gains and their deviations by block, in a unit that makes a task with noisy rows weigh less."""
    gains, pair = _standardised(task), task.pair
    deviations, noise = pair.deviations, pair.noise
    if deviations is None or not deviations.size or noise is None:
        return gains, np.zeros((0, 0))
    diffs = [i - b for b, i in zip(task.baseline, task.idea, strict=True) if b is not None and i is not None]
    size = math.hypot(*diffs) / math.sqrt(len(diffs))
    unit = math.hypot(size, math.sqrt(len(gains)) * noise.rows) or 1.0
    weight = size / unit if size else 1.0
    return gains * weight, deviations * (1 if task.rule.higher_is_better else -1) / unit


def check_size(tasks: int, pairs: int) -> None:
    if tasks > MOST_TASKS or pairs > MOST_PAIRS:
        limits = f"the limits are {MOST_TASKS:,} and {MOST_PAIRS:,}"
        raise InputError(f"{tasks:,} tasks with {pairs:,} pairs in all are too many: {limits}")


def share_noise(tasks: Sequence[Task]) -> bool:
    """Whether a seed that is lucky on one task is so on the others, which the overall test rules out.

    This is the F-test for an effect of the seed, in the table of tasks by seeds.
    """
    from scipy.special import fdtrc

    seeds = min(len(task.idea) for task in tasks)
    rows = [row - row.mean() for row in (_standardised(task)[:seeds] for task in tasks)]
    table = np.array([row / row.std() for row in rows if row.std() > 1e-9])
    if len(table) < 2 or seeds < 3:
        return False
    common = table.mean(axis=0)
    between, within = len(table) * np.sum(common**2), max(np.sum((table - common) ** 2), 1e-12)
    others = len(table) - 1
    return bool(fdtrc(seeds - 1, others * (seeds - 1), others * between / within) < _SHARED_NOISE_LEVEL)


def overall_verdict(significant_gain: float, family: Sequence[Comparison]) -> Overall:
    """One task alone cannot give `helps` or `harms`: that would be a second chance for a false verdict."""
    found = {comparison.verdict for comparison in family}
    if (significant_gain > 0 or BETTER in found) and (significant_gain < 0 or WORSE in found):
        return "mixed"
    if significant_gain:
        return "helps" if significant_gain > 0 else "harms"
    return "no_effect" if found == {NO_EFFECT} else "inconclusive"


def _unscaled(task: Task) -> np.ndarray:
    return -np.array([as_losses(arm, task.rule.higher_is_better) for arm in (task.baseline, task.idea)])


def _exponent(task: Task) -> int:
    values = _unscaled(task)
    return int(np.frexp(np.abs(values[np.isfinite(values)]).max(initial=0))[1])


def _scores(task: Task) -> np.ndarray:
    """[arm, seed], where higher is better and a diverged run is -inf. Scaled so that no sum overflows."""
    return np.ldexp(_unscaled(task), -_exponent(task))


def _gains(scores: np.ndarray) -> np.ndarray:
    return np.subtract(scores[1], scores[0], out=np.zeros(scores.shape[1]), where=scores[1] != scores[0])


def _standardised(task: Task) -> np.ndarray:
    """Divided by the root mean square, which no flip changes, so the test stays exact.

    Where a run diverged, the task gives signs alone, as a single study does.
    """
    scores = _scores(task)
    gains = _gains(scores) if np.isfinite(scores).all() else np.sign(_gains(scores))
    return gains / (np.sqrt(np.mean(gains**2)) or 1.0)


def _relative_gains(scores: np.ndarray, shift: float) -> np.ndarray:
    finished = scores[0][np.isfinite(scores[0])]
    scale = abs(finished.mean()) if len(finished) else 1.0
    return (_gains(scores) + shift) / (scale or np.nan)


def summary_estimates(tasks: Sequence[Task]) -> tuple[Estimate, Estimate]:
    scores, sizes = list(map(_scores, tasks)), [len(task.idea) for task in tasks]

    def both(weights: Sequence[np.ndarray], shifts: np.ndarray) -> np.ndarray:
        """`shifts` are added to the idea's scores on each task."""
        gains = np.concatenate(list(map(_relative_gains, scores, shifts)))
        each = zip(scores, shifts, weights, strict=True)
        chances = [probability_of_improvement(s[0], s[1] + shift, w) for s, shift, w in each]
        # No gain is a share of a baseline whose mean is zero.
        iqm = interquartile_mean(gains, np.hstack(weights)) + (np.nan if np.isnan(gains).any() else 0)
        return np.stack([iqm, np.mean(chances, axis=0)])

    def estimate(value: np.ndarray, drawn: np.ndarray) -> Estimate:
        low, high = map(finite_or_none, np.quantile(drawn, [ALPHA / 2, 1 - ALPHA / 2], method="nearest"))
        ends = None if low is None or high is None or min(sizes) < 2 else (low, high)
        return Estimate(finite_or_none(value.item()), ends)

    values = both([np.ones((1, n)) for n in sizes], np.zeros(len(tasks)))
    iqm, chance = map(estimate, values, np.hstack([both(*draws) for draws in _draws(tasks)]))
    return iqm, chance


def _draws(tasks: Sequence[Task]) -> Iterator[tuple[list[np.ndarray], np.ndarray]]:
    """Weights on each task's seeds, and the luck of its test rows, in the unit of `_scores`."""
    noises = [task.pair.noise if task.leave_outs is not None else None for task in tasks]
    luck = np.array(
        [np.ldexp(n.rows, -_exponent(t)) if n else 0.0 for t, n in zip(tasks, noises, strict=True)]
    )
    generator = np.random.default_rng(1)
    for weights in stratified_draws([len(task.idea) for task in tasks]):
        step = _DRAWS_A_SHIFT if luck.any() else len(weights[0])
        for start in range(0, len(weights[0]), step):
            yield [w[start : start + step] for w in weights], luck * generator.standard_normal(len(tasks))
