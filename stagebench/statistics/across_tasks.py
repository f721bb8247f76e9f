"""One verdict on an idea from several tasks, whose metrics may differ in unit and direction."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from stagebench_kernels.errors import InputError
from stagebench_kernels.permutation import plain_test

from .aggregates import interquartile_mean, probability_of_improvement, stratified_draws
from .comparison import MOST_PAIRS, Comparison, Rule, compare_family, holm
from .power import ALPHA
from .summary import Values, as_losses, finite_or_none
from .verdicts import BETTER, NO_EFFECT, WORSE

Overall = Literal["helps", "harms", "mixed", "no_effect", "inconclusive"]
MOST_TASKS = 2_000
_SHARED_NOISE_LEVEL = 0.01


@dataclass(frozen=True)
class Task:
    """One idea's values on one task, paired with the baseline's by position."""

    name: str
    baseline: Values
    idea: Values
    rule: Rule


@dataclass(frozen=True)
class Estimate:
    value: float | None
    ci95: tuple[float, float] | None


@dataclass(frozen=True)
class AcrossTasks:
    """The verdict holds `p_holm`, which corrects for several ideas, or without it `p_value`, against 5%."""

    verdict: Overall
    p_value: float
    p_method: str
    p_holm: float | None
    iqm: Estimate  # of the idea's gain on each seed, as a share of |that task's baseline mean|
    probability_of_improvement: Estimate
    per_task: dict[str, Comparison]  # Holm-corrected among the tasks

    def tasks_with(self, verdict: str) -> list[str]:
        return [name for name, comparison in self.per_task.items() if comparison.verdict == verdict]


def compare_across(ideas: Sequence[Sequence[Task]]) -> list[AcrossTasks]:
    """Takes each idea's tasks."""
    for tasks in ideas:
        check_size(len(tasks), sum(len(task.idea) for task in tasks))
    families = [compare_family([(t.baseline, t.idea) for t in ts], [t.rule for t in ts]) for ts in ideas]
    # Each task weighs the same, however many seeds it has.
    tests = [plain_test(np.concatenate([_standardised(t) / len(t.idea) for t in ts])) for ts in ideas]
    corrected = holm([test.p_value for test in tests])
    return [
        AcrossTasks(
            _verdict(test.statistic if p < ALPHA else 0.0, family),
            test.p_value,
            test.method,
            p if len(ideas) > 1 else None,
            *_estimates(tasks),
            per_task={task.name: comparison for task, comparison in zip(tasks, family, strict=True)},
        )
        for tasks, family, test, p in zip(ideas, families, tests, corrected, strict=True)
    ]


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


def _verdict(significant_gain: float, family: Sequence[Comparison]) -> Overall:
    """One task alone cannot give `helps` or `harms`: that would be a second chance for a false verdict."""
    found = {comparison.verdict for comparison in family}
    if (significant_gain > 0 or BETTER in found) and (significant_gain < 0 or WORSE in found):
        return "mixed"
    if significant_gain:
        return "helps" if significant_gain > 0 else "harms"
    return "no_effect" if found == {NO_EFFECT} else "inconclusive"


def _scores(task: Task) -> np.ndarray:
    """[arm, seed], where higher is better and a diverged run is -inf. Scaled so that no sum overflows."""
    values = -np.array([as_losses(arm, task.rule.higher_is_better) for arm in (task.baseline, task.idea)])
    return np.ldexp(values, -np.frexp(np.abs(values[np.isfinite(values)]).max(initial=0))[1])


def _gains(scores: np.ndarray) -> np.ndarray:
    return np.subtract(scores[1], scores[0], out=np.zeros(scores.shape[1]), where=scores[1] != scores[0])


def _standardised(task: Task) -> np.ndarray:
    """Divided by the root mean square, which no flip changes, so the test stays exact.

    Where a run diverged, the task gives signs alone, as a single study does.
    """
    scores = _scores(task)
    gains = _gains(scores) if np.isfinite(scores).all() else np.sign(_gains(scores))
    return gains / (np.sqrt(np.mean(gains**2)) or 1.0)


def _relative_gains(scores: np.ndarray) -> np.ndarray:
    finished = scores[0][np.isfinite(scores[0])]
    scale = abs(finished.mean()) if len(finished) else 1.0
    return _gains(scores) / (scale or np.nan)


def _estimates(tasks: Sequence[Task]) -> tuple[Estimate, Estimate]:
    scores, sizes = list(map(_scores, tasks)), [len(task.idea) for task in tasks]
    gains = np.concatenate(list(map(_relative_gains, scores)))

    def both(weights: list[np.ndarray]) -> np.ndarray:
        chances = [probability_of_improvement(s[0], s[1], w) for s, w in zip(scores, weights, strict=True)]
        return np.stack([interquartile_mean(gains, np.hstack(weights)), np.mean(chances, axis=0)])

    def estimate(value: np.ndarray, drawn: np.ndarray) -> Estimate:
        low, high = map(finite_or_none, np.quantile(drawn, [ALPHA / 2, 1 - ALPHA / 2], method="nearest"))
        ends = None if low is None or high is None or min(sizes) < 2 else (low, high)
        return Estimate(finite_or_none(value.item()), ends)

    values = both([np.ones((1, n)) for n in sizes])
    iqm, chance = map(estimate, values, np.hstack(list(map(both, stratified_draws(sizes)))))
    # No gain is a share of a baseline whose mean is zero.
    return Estimate(None, None) if np.isnan(gains).any() else iqm, chance
