"""The online bound: the seeds and the level of each confirmation.

The n-th confirmation that does not win gets the n-th share of `fdr`, and the shares sum to 1. A win hands its
share on to the next. Until the first false win, the n-th idea without merit therefore has the n-th share at
most, so the chance of any false win is at most `fdr`, and with it the expected share of false wins. This is
a fallback procedure. Unlike LORD++ or ADDIS it assumes nothing about how the p-values depend on each other,
and ideas that are scored on the same rows share those rows' luck.
"""

import math
from dataclasses import dataclass

from stagebench.options import FIRST_STRETCH, FIRST_TUNING_SEED, STRETCH
from stagebench.statistics.power import ALPHA, USUAL_PAIRS

MOST_CONFIRMATIONS = (FIRST_TUNING_SEED - FIRST_STRETCH) // STRETCH
_HALF_SPENT = 10  # after so many confirmations without a win
_LOOKS = 3


@dataclass(frozen=True)
class Grant:
    """Each of the `looks`, in seeds from `first_seed`, holds a two-sided p against `alpha`."""

    first_seed: int
    looks: list[int]
    alpha: float


def level_after(without_a_win: int, fdr: float) -> float:
    """The chance of a false win that a confirmation may take. Those that are still running have no win."""
    return fdr * _HALF_SPENT / ((without_a_win + _HALF_SPENT) * (without_a_win + _HALF_SPENT + 1))


def grant(earlier: int, level: float, seeds: int | None = None) -> Grant:
    """For the confirmation that follows so many. With `seeds` there is one look, else they double."""
    count = 1 if seeds else _LOOKS
    alpha = min(2 * level / count, ALPHA)  # only one of the two sides is a win
    fewest = max(math.floor(math.log2(2 / alpha)) + 1, seeds or USUAL_PAIRS)  # n seeds give p >= 2 / 2^n
    looks = sorted({min(fewest << doubling, STRETCH) for doubling in range(count)})
    return Grant(FIRST_STRETCH + earlier * STRETCH, looks, alpha)
