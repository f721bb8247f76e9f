"""The counts of counting.py in NumPy: their reference, and quicker for a few tests than loading numba."""

import numpy as np


def count_signs(d: np.ndarray, below: np.ndarray, above: np.ndarray, signs: np.ndarray) -> np.ndarray:
    """Per row of d, the rows of signs whose sum is <= below or >= above."""
    counts = np.empty(len(d), dtype=np.int64)
    for start in range(0, len(d), 64):
        block = slice(start, start + 64)
        sums = d[block] @ signs.T
        counts[block] = ((sums <= below[block, None]) | (sums >= above[block, None])).sum(axis=1)
    return counts


def count_sampled(d: np.ndarray, below: np.ndarray, above: np.ndarray, flips: np.ndarray) -> np.ndarray:
    bits = np.unpackbits(flips, axis=1, count=d.shape[1], bitorder="little")
    return count_signs(d, below, above, 1 - 2 * bits.view(np.int8))


def count_all(d: np.ndarray, below: np.ndarray, above: np.ndarray) -> np.ndarray:
    counts = np.zeros(len(d), dtype=np.int64)
    half = d.shape[1] // 2
    for row, values in enumerate(d):
        left, right = _sorted_sums(values[:half]), _sorted_sums(values[half:])
        for bound in (below[row], -above[row]):
            if bound > -np.inf:
                # bound - left is bound + left in reverse, and rising keys are found faster.
                counts[row] += np.searchsorted(right, bound + left, side="right").sum()
    return counts


def _sorted_sums(values: np.ndarray) -> np.ndarray:
    sums = np.zeros(1 << len(values))
    for k, value in enumerate(values):
        np.add(sums[: 1 << k], value, out=sums[1 << k : 2 << k])
        sums[: 1 << k] -= value
    sums.sort()
    return sums
