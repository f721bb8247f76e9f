"""How finely the seeds resolve an effect, and how many it would take."""

import math
from bisect import bisect
from collections.abc import Sequence
from functools import cache
from statistics import NormalDist, stdev

import numpy as np

ALPHA = 0.05
POWER = 0.8
FEWEST_PAIRS = 6  # the smallest two-sided p is 2 / 2^n


def half_width(diffs: Sequence[float], alpha: float = ALPHA) -> float:
    """Of the Student interval for the mean."""
    return critical_t(len(diffs) - 1, alpha) * (stdev(diffs) / math.sqrt(len(diffs)))


@cache
def critical_t(freedom: int, alpha: float) -> float:
    """To three decimals, as the report format asks. SciPy's takes a third of `compare`'s time to import."""
    odd = freedom % 2
    k = np.arange(2 + odd, freedom + 1, 2)

    def within(thousandths: int) -> float:
        """P(|T| < t) half a thousandth further on: the finite series in cos² of atan(t / √freedom)."""
        angle = math.atan((thousandths + 0.5) / 1000 / math.sqrt(freedom))
        terms = np.append(math.cos(angle) ** odd, (1 - 1 / k) * math.cos(angle) ** 2).cumprod()
        series = math.sin(angle) * terms[:-1].sum()
        return (angle + series) * 2 / math.pi if odd else series

    return bisect(range(10**7), 1 - alpha, key=within) / 1000


def seeds_needed(diffs: Sequence[float], effect: float) -> int | None:
    """Pairs for 80% power at the 5% level against a true difference of `effect`, given this spread.

    This is the paired t-test's sample size in Guenther's form, which the permutation test follows closely
    from 7 pairs on. With 6 it needs every pair to agree. None where no number of seeds would do.
    """
    if effect == 0:
        return None
    normal = NormalDist()
    noise = stdev(diffs) / effect
    if noise == 0 or normal.cdf(1 / noise) ** FEWEST_PAIRS >= POWER:
        return FEWEST_PAIRS
    z = normal.inv_cdf(1 - ALPHA / 2)
    root = (z + normal.inv_cdf(POWER)) * noise
    needed = root * root + z * z / 2
    return max(FEWEST_PAIRS + 1, math.ceil(needed)) if needed < 2**53 else None
