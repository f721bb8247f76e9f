"""How finely the seeds resolve an effect, and how many it would take."""

import math
from collections.abc import Sequence
from statistics import NormalDist, stdev

ALPHA = 0.05
POWER = 0.8
FEWEST_PAIRS = 6  # the smallest two-sided p is 2 / 2^n
USUAL_PAIRS = 8


def default_pairs(family: int) -> int:
    """Enough for a result to pass Holm's correction among so many comparisons."""
    return max(USUAL_PAIRS, math.floor(math.log2(2 * family / ALPHA)) + 1)


def half_width(diffs: Sequence[float], alpha: float = ALPHA) -> float:
    """Of the Student interval for the mean. The report format rounds t to three decimals."""
    from scipy.special import stdtrit  # only now, so that --help and bad input are answered at once

    n = len(diffs)
    return round(float(stdtrit(n - 1, 1 - alpha / 2)), 3) * (spread(diffs) / math.sqrt(n))


def seeds_needed(diffs: Sequence[float], effect: float, rows_se: float = 0.0) -> int | None:
    """Pairs for 80% power at the 5% level against a true difference of `effect`, given this spread.

    This is the paired t-test's sample size in Guenther's form, which the permutation test follows closely
    from 7 pairs on. With 6 it needs every pair to agree. `rows_se` is the noise that no seeds shrink.
    None where no number of seeds would do.
    """
    normal = NormalDist()
    z = normal.inv_cdf(1 - ALPHA / 2)
    distance = z + normal.inv_cdf(POWER)
    if effect <= distance * rows_se:
        return None
    noise = spread(diffs) / effect / math.sqrt(1 - (distance * rows_se / effect) ** 2)
    if noise == 0 or normal.cdf(1 / noise) ** FEWEST_PAIRS >= POWER:
        return FEWEST_PAIRS
    root = distance * noise
    needed = root * root + z * z / 2
    return max(FEWEST_PAIRS + 1, math.ceil(needed)) if needed < 2**53 else None


def spread(diffs: Sequence[float]) -> float:
    try:
        return stdev(diffs)
    except OverflowError:  # differences of both signs near the largest float
        return math.inf
