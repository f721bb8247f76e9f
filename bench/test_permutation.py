"""The permutation test against SciPy's exact test, and against sampling in vectorised NumPy."""

import numpy as np
import pytest
import scipy.stats

from stagebench import permutation_test

DRAWS = 20_000
CALLS = 50  # one call of ours is too short to time


def differences(*shape):
    return np.random.default_rng(0).normal(0.2, 1, shape)


def repeated(function):
    return lambda: [function() for _ in range(CALLS)]


def test_exact_at_16_pairs(race):
    d = differences(16 if race.timed else 13)

    def ours():
        return permutation_test(d, method="exact").p_value

    def by_scipy():
        return scipy.stats.permutation_test(
            (d,), np.sum, permutation_type="samples", vectorized=True, n_resamples=np.inf
        ).pvalue

    assert ours() == by_scipy()
    seconds = race({"ours": repeated(ours), "scipy": by_scipy}, rounds=2, warm_up=False)
    race.record(
        "permutation exact 16: against SciPy", CALLS * seconds["scipy"] / seconds["ours"], target=1000
    )
    race.note("permutation exact 16: µs", 1e6 * seconds["ours"] / CALLS)


def test_sampled_at_64_pairs(race):
    d = differences(64)

    def ours():
        return permutation_test(d, method="monte-carlo", resamples=DRAWS).p_value

    def share_as_extreme(sums):
        return (np.count_nonzero(np.abs(sums) >= abs(d.sum())) + 1) / (DRAWS + 1)

    def numpy_signs():
        return share_as_extreme(np.random.default_rng(0).choice([-1.0, 1.0], (DRAWS, len(d))) @ d)

    def numpy_bits():
        """NumPy at its best: one random bit a sign."""
        raw = np.frombuffer(np.random.default_rng(0).bytes(DRAWS * len(d) // 8), np.uint8)
        return share_as_extreme(d.sum() - 2 * (np.unpackbits(raw).reshape(DRAWS, -1) @ d))

    assert [numpy_signs(), numpy_bits()] == pytest.approx([ours()] * 2, abs=0.02)
    seconds = race({f.__name__: repeated(f) for f in (ours, numpy_signs, numpy_bits)}, rounds=3)
    race.record("permutation sampled 64: against NumPy", seconds["numpy_signs"] / seconds["ours"], target=15)
    race.record(
        "permutation sampled 64: against NumPy on packed bits", seconds["numpy_bits"] / seconds["ours"]
    )
    race.note("permutation sampled 64: µs", 1e6 * seconds["ours"] / CALLS)


def test_exact_at_40_pairs(race):
    d = differences(40)
    seconds = race({"ours": lambda: permutation_test(d, method="exact")})
    race.note("permutation exact 40: ms", 1e3 * seconds["ours"])
