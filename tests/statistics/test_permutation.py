import math
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stagebench import permutation_test
from stagebench_kernels import permutation
from stagebench_kernels.permutation import plain_test, sampled_flips, sign_flip

ALTERNATIVES = sign_flip.ALTERNATIVES
either = pytest.mark.parametrize("test", [plain_test, permutation_test], ids=["numpy", "numba"])


def rational_p(d, alternative):
    """Counts the flips by their sum, with no rounding anywhere."""
    ways = {0: 1}
    for value in d:
        grown = {}
        for total, count in ways.items():
            for flipped in (total + value, total - value):
                grown[flipped] = grown.get(flipped, 0) + count
        ways = grown
    seen = sum(d)
    extreme = {
        "two-sided": lambda s: abs(s) >= abs(seen),
        "greater": lambda s: s >= seen,
        "less": lambda s: s <= seen,
    }
    return Fraction(sum(count for total, count in ways.items() if extreme[alternative](total)), 2 ** len(d))


@either
@given(
    st.lists(st.integers(-30, 30), min_size=1, max_size=14),
    st.sampled_from([7, 10, 1000]),
    st.sampled_from(ALTERNATIVES),
)
def test_exact_p_is_the_rational_enumeration(test, numerators, denominator, alternative):
    d = [Fraction(k, denominator) for k in numerators]
    assert test([float(x) for x in d], alternative).p_value == rational_p(d, alternative)


@either
@pytest.mark.parametrize("alternative", ALTERNATIVES)
@pytest.mark.parametrize("n", [23, 40])
def test_exact_p_holds_up_to_forty_pairs(test, n, alternative):
    d = np.random.default_rng(n).integers(-90, 120, n)
    result = test(d / 10, alternative)
    assert (result.method, result.p_value) == ("exact", rational_p(d.tolist(), alternative))


@either
@pytest.mark.parametrize(
    ("d", "alternative", "p"),
    [
        ([0.1, 0.2, -0.3, 0.5], "greater", 0.3125),
        ([0.1, 0.2, -0.3], "greater", 0.625),
        ([0] * 6, "two-sided", 1),
        ([1, -1], "two-sided", 1),
        ([1, 2, 3, 4, 5], "two-sided", 0.0625),
        ([1e308] * 8, "two-sided", 2 / 256),
        ([5e-324] * 8, "two-sided", 2 / 256),
    ],
)
def test_known_values(test, d, alternative, p):
    assert test(d, alternative).p_value == p


@given(st.lists(st.floats(1e-3, 1e3), min_size=8, max_size=8), st.sampled_from([-1, 1]))
def test_eight_values_of_one_sign_give_the_stage2_figure(values, sign):
    assert permutation_test(sign * np.array(values), method="stage2").p_value == 0.0081


@pytest.mark.parametrize("n", [7, 301])
def test_stage2_is_the_prescribed_estimate(n):
    d = np.random.default_rng(n).normal(0.05, 1, n)
    signs = np.random.default_rng(0).choice([-1, 1], size=(20000, n))
    assert permutation_test(d, method="stage2").p_value == np.mean(abs(signs @ d) >= abs(d.sum()) - 1e-9)


@pytest.mark.parametrize("method", ["auto", "monte-carlo", "stage2"])
def test_a_sampled_p_is_never_zero(method):
    assert permutation_test(np.arange(1, 61), method=method).p_value == 1 / 20001


@pytest.mark.parametrize("n", [1, 9, 64, 65, 300])
def test_sampling_counts_the_flips_that_it_draws(n):
    d = np.random.default_rng(n).integers(-9, 11, n)
    bits = np.unpackbits(np.concatenate(list(sampled_flips(n, 15000, 3))), axis=1, count=n, bitorder="little")
    sums = (1 - 2 * bits.astype(int)) @ d
    for alternative, extreme in zip(
        ALTERNATIVES, (abs(sums) >= abs(d.sum()), sums >= d.sum(), sums <= d.sum()), strict=True
    ):
        p = permutation_test(d / 10, alternative, "monte-carlo", resamples=15000, seed=3).p_value
        assert p == (extreme.sum() + 1) / 15001
    assert plain_test(d / 10, method="monte-carlo") == permutation_test(d / 10, method="monte-carlo")
    exact = float(rational_p(d.tolist(), "less"))
    assert abs(p - exact) <= 4 * math.sqrt(exact * (1 - exact) / 15000) + 1e-4


@given(st.lists(st.integers(-999, 999), min_size=1, max_size=18), st.randoms())
def test_order_sign_and_scale_change_nothing(values, random):
    d = np.array(values) / 100
    shuffled = random.sample(list(d), len(d))
    assert len({permutation_test(same).p_value for same in (d, shuffled, -d, d * 1e-12)}) == 1


@pytest.mark.parametrize("method", ["exact", "monte-carlo", "stage2"])
def test_each_row_is_its_own_test(method):
    d = (np.random.default_rng(0).normal(size=(10, 70)) * np.logspace(-30, 30, 70)).T
    result = permutation_test(d, method=method)
    assert result.p_value.tolist() == [permutation_test(row, method=method).p_value for row in d]
    assert result.statistic == pytest.approx(d.mean(axis=1), rel=1e-9, abs=0)


def test_threads_share_no_state():
    rows = np.random.default_rng(0).normal(size=(16, 26))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(permutation_test, rows))
    assert [result.p_value for result in results] == permutation_test(rows).p_value.tolist()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 2, math.nan],), r"diffs\[2\] is nan"),
        (([[1, 2], [-math.inf, 3]],), r"diffs\[1, 0\] is -inf"),
        (([1, None],), r"diffs\[1\]"),
        (([],), "empty"),
        (([[1, 2], [3]],), "rows of one length"),
        ((["a"],), "real numbers"),
        (([1j],), "real numbers"),
        ((3.0,), "shape"),
        ((np.ma.array([1, 2], mask=[0, 1]),), "masked"),
        (([1], "both"), "two-sided, greater, less"),
        (([1], "less", "fast"), "auto, exact"),
        (([1] * 41, "less", "exact"), "40 pairs at most"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        permutation_test(*arguments)


def test_runs_where_numba_has_nowhere_to_cache(tmp_path):
    # Files stand where the cache folders would go, which stops root too.
    package = tmp_path / "read_only"
    shutil.copytree(
        Path(permutation.__file__).parent,
        package / "permutation",
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    shutil.copy(Path(permutation.__file__).parents[1] / "errors.py", package)
    home = package / "permutation" / "__pycache__"
    home.touch()
    script = (
        "from read_only.permutation import permutation_test, counting;"
        "print(permutation_test(range(1, 21)).p_value, counting._count_all.stats.cache_path)"
    )
    environment = {key: value for key, value in os.environ.items() if key != "NUMBA_CACHE_DIR"}
    environment |= {"HOME": str(home), "XDG_CACHE_HOME": str(home)}
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True)
    assert output.split() == [str(2 / 2**20), "None"]
