"""The interquartile mean and the probability of improvement, as Agarwal et al. (2021) define them.

Both take `weights` [draws, runs], how often each run counts, so one call serves many bootstrap draws.
"""

from collections.abc import Iterator, Sequence

import numpy as np

DRAWS = 2_000
_BLOCK_WEIGHTS = 1 << 20


def interquartile_mean(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Leaves out the lowest and the highest n // 4 values, which may be infinite."""
    order, cut = np.argsort(values), len(values) // 4
    kept = np.diff(_running(weights[:, order]).clip(cut, len(values) - cut))
    with np.errstate(invalid="ignore", over="ignore"):
        return np.where(kept > 0, kept * values[order], 0.0).sum(axis=1) / (len(values) - 2 * cut)


def probability_of_improvement(baseline: np.ndarray, idea: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """That any run of the idea scores above any run of the baseline, on one task. A tie counts half."""
    order = np.argsort(baseline)
    below = _running(weights[:, order])
    beaten = below[:, baseline[order].searchsorted(idea, "left")]
    beaten_or_tied = below[:, baseline[order].searchsorted(idea, "right")]
    return (weights * (beaten + beaten_or_tied)).sum(axis=1) / (2 * len(idea) ** 2)


def stratified_draws(sizes: Sequence[int]) -> Iterator[list[np.ndarray]]:
    """Blocks of weights, one array per task: seeds are drawn with replacement within their task."""
    generator, block = np.random.default_rng(0), max(1, _BLOCK_WEIGHTS // sum(sizes))

    def counts(draws: int, n: int) -> np.ndarray:
        drawn = generator.integers(n, size=(draws, n)) + n * np.arange(draws)[:, None]
        return np.bincount(drawn.ravel(), minlength=draws * n).reshape(draws, n)

    for start in range(0, DRAWS, block):
        yield [counts(min(block, DRAWS - start), n) for n in sizes]


def _running(weights: np.ndarray) -> np.ndarray:
    return np.pad(weights.cumsum(axis=1), ((0, 0), (1, 0)))
