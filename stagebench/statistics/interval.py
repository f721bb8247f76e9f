"""The interval for the mean difference: the shifts that the permutation test does not reject.

Flipping a subset S of d - shift gives a sum as extreme as the observed one exactly when the shift lies
between the mean of S and the mean of the rest. So the ends are order statistics of subset means.
"""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from statistics import NormalDist

import numpy as np

from stagebench_kernels.permutation import EXACT_LIMIT, RESAMPLES, plain_test, sampled_flips

from .power import ALPHA

WORTH_NUMBA = 10_000  # pairs; fewer are tested in less time than numba takes to load
_LISTED_LIMIT = 20  # pairs whose subset means all fit in memory
_FINE_LIMIT = 32  # pairs; beyond, each step of the search is slow
_TILE = 128  # bytes of a draw whose sums stay in the cache
_FINE, _COARSE = 1e-8, 2e-5  # the search's tolerance, as a share of the differences' range


def interval(diffs: Sequence[float], alpha: float = ALPHA) -> tuple[float, float] | None:
    """None where the test can reject nothing at this level, as below six pairs at 5%."""
    if alpha <= (2.0 ** (1 - len(diffs)) if len(diffs) <= EXACT_LIMIT else 1 / (RESAMPLES + 1)):
        return None
    scale = math.ldexp(0.5, math.frexp(max(map(abs, diffs)))[1])  # exact, and keeps the sums in range
    d = np.asarray(diffs, dtype=np.float64) / scale
    if len(d) <= _LISTED_LIMIT:
        low, high = _from_all_subsets(d, alpha)
    elif len(d) <= EXACT_LIMIT:
        with ThreadPoolExecutor(2) as pool:
            low, negated = pool.map(_search_lower_end, (d, -d), (alpha, alpha))
        high = -negated
    else:
        low, high = _from_sampled_subsets(d, alpha)
    return scale * low + 0.0, scale * high + 0.0  # + 0.0 turns -0.0 into 0.0


def _subset_sums(d: np.ndarray) -> np.ndarray:
    """Along the last axis. Bit j of a sum's place says whether it holds difference j."""
    sums = np.zeros((*d.shape[:-1], 1))
    for j in range(d.shape[-1]):
        sums = np.concatenate([sums, sums + d[..., j, None]], axis=-1)
    return sums


def _from_all_subsets(d: np.ndarray, alpha: float) -> tuple[float, float]:
    sums, sizes = _subset_sums(np.stack([d, np.ones(len(d))]))
    means = np.sort(sums[1:] / sizes[1:])
    rank = math.ceil(alpha / 2 * len(sums)) - 1  # the empty subset counts at every shift
    return float(means[rank - 1]), float(means[-rank])


def _from_sampled_subsets(d: np.ndarray, alpha: float) -> tuple[float, float]:
    """Uses the draws of the sampled test, so the two agree on whether zero is rejected."""
    n = len(d)
    flipped_sums, blocks = _flipped_sums(d), []
    used = np.packbits(np.arange(n + -n % 64) < n, bitorder="little").view(np.uint64)
    for flips in sampled_flips(n, RESAMPLES, seed=0):
        sums, sizes = flipped_sums(flips), np.bitwise_count(flips.view(np.uint64) & used).sum(axis=1)
        blocks.append(np.stack([sums / sizes, (d.sum() - sums) / (n - sizes)]))
    means = np.concatenate(blocks, axis=1)
    rank = math.ceil(alpha * (RESAMPLES + 1)) - 1
    return float(np.sort(means.min(axis=0))[rank - 1]), float(np.sort(means.max(axis=0))[-rank])


def _flipped_sums(d: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """From a block of draws to the sum of the differences that each flips."""
    if len(d) > WORTH_NUMBA:
        from stagebench_kernels.permutation.counting import signed_sums

        return lambda flips: (d.sum() - signed_sums(d, flips)) / 2
    # A draw has a byte for every eight differences, which looks up the sum of those that it flips.
    table = _subset_sums(np.append(d, np.zeros(-len(d) % 64)).reshape(-1, 8))

    def looked_up(flips: np.ndarray) -> np.ndarray:
        sums = np.zeros(len(flips))
        for start in range(0, len(table), _TILE):
            tile = table[start : start + _TILE]
            sums += tile.take(flips[:, start : start + _TILE] + 256 * np.arange(len(tile))).sum(axis=1)
        return sums

    return looked_up


def _search_lower_end(d: np.ndarray, alpha: float) -> float:
    """False position (Anderson and Björck's form) on log p, which is close to a line in the shift."""

    def excess(p: float) -> float:
        return math.log(p / (alpha / 2))

    low, high = float(d.min()), float(d.mean())
    at_low, at_high = excess(0.5 ** int(np.sum(d > low))), excess(0.5)
    if at_low >= 0:
        return low
    share = _FINE if len(d) <= _FINE_LIMIT else _COARSE
    tolerance = max(share * float(np.ptp(d)), 8 * math.ulp(max(abs(low), abs(high))))
    # The sums are nearly normal, so the end is usually between the shifts that give these z-scores.
    scores = [NormalDist().inv_cdf(1 - alpha / 2) + nudge for nudge in (-0.04, 0.01)]
    guesses = [high - float(d.std()) * z / math.sqrt(len(d) - z * z) for z in scores if z * z < len(d)]
    last_side = 0
    while high - low > tolerance:
        shift = guesses.pop() if guesses else low + (high - low) * at_low / (at_low - at_high)
        shift = min(max(shift, low + tolerance / 2), high - tolerance / 2)
        value = excess(plain_test(d - shift, "greater").p_value)
        side = -1 if value < 0 else 1
        # An end that stays put twice loses weight. On a flat step of p, it loses half.
        progress = 1 - value / (at_low if value < 0 else at_high)
        weight = 1 if side != last_side else progress if progress > 0.5 else 0.5
        if value < 0:
            low, at_low, at_high = shift, value, weight * at_high
        else:
            high, at_high, at_low = shift, value, weight * at_low
        last_side = side
    # Tied differences often put the end on zero itself. The interval must agree with the test there.
    holds_zero = low - tolerance <= 0 <= high + tolerance and excess(plain_test(d, "greater").p_value) >= 0
    return 0.0 if holds_zero else high
