"""Checks the input, chooses a method and turns counts into p-values."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from ..errors import InputError, check_choice
from . import plain
from .flips import EXACT_LIMIT, RESAMPLES, sampled_flips, stage2_signs

ALTERNATIVES = ("two-sided", "greater", "less")
METHODS = ("auto", "exact", "monte-carlo", "stage2")
TIE_TOLERANCE = 1e-10  # of the sum of |d|


@dataclass(frozen=True)
class PermutationResult:
    """`p_value` and `statistic`, the mean difference, are floats, or arrays with an entry per row."""

    p_value: Any
    statistic: Any
    method: str


def permutation_test(
    diffs: Any,
    alternative: str = "two-sided",
    method: str = "auto",
    *,
    resamples: int = RESAMPLES,
    seed: int = 0,
) -> PermutationResult:
    """Tests whether paired differences are centred on zero, by flipping their signs.

    `diffs` is [pairs], or [tests, pairs] for a test a row. `alternative` is "two-sided", "greater" or "less".
    `method` is "exact" (all 2^n flips, up to 40 pairs), "monte-carlo" ((count + 1) / (resamples + 1), drawn
    from `seed`), "stage2" (the report format's fixed 20,000 draws) or "auto" (exact where it can be).
    Sums within 1e-10 · Σ|d| of the observed one are ties, and count against significance.
    """
    check_choice("alternative", alternative, ALTERNATIVES)
    check_choice("method", method, METHODS)
    for name, value, least in (("resamples", resamples, 1), ("seed", seed, 0)):
        if not isinstance(value, int | np.integer) or value < least:
            raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return _test(_as_differences(diffs), alternative, method, resamples, seed, compiled=True)


def plain_test(diffs: Any, alternative: str = "two-sided", method: str = "auto") -> PermutationResult:
    """The same result without numba, which takes longer to load than a report's few tests take in NumPy."""
    return _test(_as_differences(diffs), alternative, method, RESAMPLES, seed=0, compiled=False)


def _test(
    given: np.ndarray, alternative: str, method: str, resamples: int, seed: int, compiled: bool
) -> PermutationResult:
    n = given.shape[-1]
    if method == "auto":
        method = "exact" if n <= EXACT_LIMIT else "monte-carlo"
    if method == "exact" and n > EXACT_LIMIT:
        raise InputError(f"the exact test takes {EXACT_LIMIT} pairs at most, not {n}: use 'monte-carlo'")

    # Scaling by a power of two is exact, and keeps sums of huge or tiny values in range.
    rows = given.reshape(-1, n)
    exponent = np.frexp(np.abs(rows).max(axis=1))[1]
    d = np.ldexp(rows, -exponent[:, None], order="C")
    observed = d.sum(axis=1)
    below, above = _extreme_region(observed, TIE_TOLERANCE * np.abs(d).sum(axis=1), alternative)
    if method == "exact":
        # Where the two tails overlap they hold every sum, and may have counted some twice.
        p = np.minimum(_counters(compiled).count_all(d, below, above) / 2.0**n, 1.0)
    elif method == "monte-carlo":
        count = _counters(compiled).count_sampled
        counts = sum(count(d, below, above, flips) for flips in sampled_flips(n, resamples, seed))
        p = (counts + 1) / (resamples + 1)
    else:
        counts = sum(plain.count_signs(d, below, above, signs) for signs in stage2_signs(n))
        p = np.where(counts == 0, 1 / (RESAMPLES + 1), counts / RESAMPLES)
    mean = np.ldexp(observed / n, exponent)
    if given.ndim == 1:
        return PermutationResult(float(p[0]), float(mean[0]), method)
    return PermutationResult(p, mean, method)


def _as_differences(diffs: Any) -> np.ndarray:
    if hasattr(diffs, "detach"):
        diffs = diffs.detach().cpu().double()
    if np.ma.is_masked(diffs):
        raise InputError("diffs has masked entries: pass only the pairs to test")
    try:
        d = np.asarray(diffs)
        if d.dtype.kind not in "biufO":
            raise TypeError(f"its type is {d.dtype}")
        d = d.astype(np.float64, copy=False)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"diffs must be real numbers, in rows of one length: {error}") from None
    if d.ndim not in (1, 2):
        raise InputError(f"diffs must be [pairs] or [tests, pairs], not of shape {list(d.shape)}")
    if d.size == 0:
        raise InputError("diffs is empty: the test needs at least one pair")
    finite = np.isfinite(d)
    if not finite.all():
        where = np.argwhere(~finite)[0].tolist()
        raise InputError(f"diffs{where} is {d[tuple(where)]}: every difference must be finite")
    return d


def _extreme_region(observed: np.ndarray, tie: np.ndarray, alternative: str) -> tuple[np.ndarray, np.ndarray]:
    """A sum is at least as extreme as the observed one if it is <= the first result or >= the second."""
    if alternative == "two-sided":
        bound = np.abs(observed) - tie
        return -bound, bound
    never = np.full(len(observed), np.inf)
    return (-never, observed - tie) if alternative == "greater" else (observed + tie, never)


def _counters(compiled: bool) -> ModuleType:
    if not compiled:
        return plain
    from . import counting

    return counting
