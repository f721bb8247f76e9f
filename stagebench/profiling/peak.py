"""This machine's fp32 multiply-add peak, on the active instruction set."""

import time
from concurrent.futures import ThreadPoolExecutor

from stagebench_kernels import _native

_ROUNDS = 5_000_000  # some 20 ms


def fma_peak(threads: int, attempts: int = 7) -> float:
    """FLOP/s of that many threads together: the best of the attempts, since noise only ever slows it."""
    best = 0.0
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(attempts):
            start = time.perf_counter()
            flops = sum(pool.map(_native.saturate_fma, [_ROUNDS] * threads))
            best = max(best, flops / (time.perf_counter() - start))
    return best
