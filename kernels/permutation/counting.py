"""The numba kernels. Each counts, per row of d, the flips whose signed sum is <= below or >= above."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np

_TILE = 16  # bytes of a draw whose sums stay in the cache


def count_all(d: np.ndarray, below: np.ndarray, above: np.ndarray) -> np.ndarray:
    tests, n = d.shape
    counts = np.empty(tests, dtype=np.int64)
    _count_all(d, below, above, np.empty((4, 1 << (n - n // 2))), counts)
    return counts


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    try:
        return numba.njit(nogil=True, cache=True)(function)
    except RuntimeError:  # no folder can hold the cache: a read-only install without a home
        return numba.njit(nogil=True)(function)


@_compiled
def _sorted_sums(d: np.ndarray, sums: np.ndarray, spare: np.ndarray) -> np.ndarray:
    """All 2^len(d) signed sums in order, in one of the two buffers: each value merges s - x with s + x."""
    sums[0] = 0.0
    size = 1
    for value in d:
        x = abs(value)
        i = j = 0
        # The sums are symmetric about zero, so the lower half gives the upper. Neither index reaches size.
        for k in range(size):
            minus, plus = sums[i] - x, sums[j] + x
            takes_minus = minus <= plus
            least = min(minus, plus)
            spare[k] = least
            spare[2 * size - 1 - k] = -least
            i += takes_minus
            j += 1 - takes_minus
        sums, spare = spare, sums
        size *= 2
    return sums[:size]


@_compiled
def _pairs_at_most(left: np.ndarray, right: np.ndarray, bound: float) -> int:
    count = i = 0
    j = len(right)
    while i < len(left) and j > 0:
        fits = left[i] + right[j - 1] <= bound
        count += fits * j
        i += fits
        j -= 1 - fits
    return count


@_compiled
def _count_all(
    d: np.ndarray, below: np.ndarray, above: np.ndarray, buffers: np.ndarray, counts: np.ndarray
) -> None:
    """Meet in the middle over all 2^n flips. buffers is [4, 2^ceil(n/2)]."""
    half = d.shape[1] // 2
    for row in range(len(d)):
        left = _sorted_sums(d[row, :half], buffers[0], buffers[1])
        right = _sorted_sums(d[row, half:], buffers[2], buffers[3])
        # By symmetry, as many sums are >= above as are <= -above.
        low = _pairs_at_most(left, right, below[row]) if below[row] > -np.inf else 0
        if above[row] == -below[row]:
            counts[row] = 2 * low
        else:
            counts[row] = low + (_pairs_at_most(left, right, -above[row]) if above[row] < np.inf else 0)


@_compiled
def signed_sums(d: np.ndarray, flips: np.ndarray) -> np.ndarray:
    """Of one row of differences, under each of flips [draws, bytes], a tile of bytes at a time."""
    sums = np.zeros(len(flips))
    t = np.empty((min(flips.shape[1], _TILE), 256))  # the sums that each value of each byte stands for
    for start in range(0, flips.shape[1], len(t)):
        width, own = min(len(t), flips.shape[1] - start), d[8 * start :]
        for byte in range(width):
            t[byte, 0] = 0.0
            for bit in range(8):
                x = own[8 * byte + bit] if 8 * byte + bit < len(own) else 0.0
                for k in range(1 << bit):
                    t[byte, k + (1 << bit)] = t[byte, k] - x
                    t[byte, k] += x
        for draw in range(len(flips)):
            total, signs = sums[draw], flips[draw, start:]
            for word in range(width // 8):
                part = 0.0
                for offset in range(8):
                    byte = 8 * word + offset
                    part += t[byte, signs[byte]]
                total += part
            sums[draw] = total
    return sums


@_compiled
def count_sampled(d: np.ndarray, below: np.ndarray, above: np.ndarray, flips: np.ndarray) -> np.ndarray:
    counts = np.empty(len(d), dtype=np.int64)
    for row in range(len(d)):
        sums = signed_sums(d[row], flips)
        low, high = below[row], above[row]
        count = 0
        for draw in range(len(sums)):
            count += (sums[draw] <= low) | (sums[draw] >= high)
        counts[row] = count
    return counts
