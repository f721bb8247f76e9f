"""Shapes, bad input, threads and the choice of kernel."""

import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close

from stagebench_kernels import _native
from stagebench_kernels.attention import Pattern, backends, cpu, dense, sparse_attention
from stagebench_kernels.attention.call import Call
from stagebench_kernels.attention.pattern import table
from tests.attention.checks import (
    assert_matches_reference,
    on_kernel,
    random_operands,
    random_pattern,
    window_with_global_tokens,
    with_gradients,
)

BAND = Pattern.band(5, 1)
X = torch.ones(2, 3, 5, 4)


@pytest.mark.parametrize(
    ("of_q", "of_keys"),
    [((), ()), ((3,), (3,)), ((2, 3, 2), (2, 3, 2)), ((2, 3), (1,)), ((1, 3), (2, 1)), ((0, 3), (0, 3))],
)
def test_leading_dimensions_work_as_in_dense_attention(of_q, of_keys):
    q, k, v = torch.randn(*of_q, 5, 4), torch.randn(*of_keys, 5, 4), torch.randn(*of_keys, 5, 6)
    assert_close(sparse_attention(q, k, v, BAND), scaled_dot_product_attention(q, k, v, BAND.to_mask()))


@pytest.mark.parametrize(("batch", "of_k", "of_v"), [((), 2, 2), ((2,), 1, 1), ((2, 3), 2, 3), ((2,), 6, 6)])
def test_grouped_queries_work_as_in_dense_attention(batch, of_k, of_v):
    q, k, v = torch.randn(*batch, 6, 5, 4), torch.randn(*batch, of_k, 5, 4), torch.randn(*batch, of_v, 5, 3)
    wanted = scaled_dot_product_attention(q, k, v, BAND.to_mask(), enable_gqa=True)
    assert_close(sparse_attention(q, k, v, BAND, enable_gqa=True), wanted)


def test_a_number_as_the_bias_is_added_to_every_score():
    q, k, v = random_operands(BAND)
    assert_close(sparse_attention(q, k, v, BAND, 3), sparse_attention(q, k, v, BAND))
    assert not sparse_attention(q, k, v, BAND, -np.inf).any()


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_no_queries_or_no_keys_at_all(shape):
    pattern = Pattern([[], []], shape)
    assert_close(sparse_attention(*random_operands(pattern), pattern), torch.zeros(1, 2, shape[0], 8))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pattern": Pattern.band(6, 1)}, "for 6 queries and 6 keys, but q has length 5"),
        ({"pattern": BAND.to_mask()}, "Pattern.from_mask"),
        ({"k": X[..., :3]}, "same head size"),
        ({"v": X[:, :, :4]}, "same length"),
        ({"k": X[:, :2]}, "do not broadcast"),
        ({"q": X[0, 0, 0]}, r"q is \[4\]"),
        ({"v": X.double()}, "torch.float64"),
        ({"q": X.long(), "k": X.long(), "v": X.long()}, "floating-point"),
        ({"k": X.numpy()}, "k must be a tensor"),
        ({"v": X.to("meta")}, "v is on meta"),
        ({"bias": torch.ones(5, 5)}, "13 pairs"),
        ({"bias": torch.ones(2, 13)}, r"broadcast to \[2, 3, 13\]"),
        ({"bias": torch.ones(13, dtype=torch.bool)}, "floating-point"),
        ({"bias": "1"}, "bias must be a tensor or a number"),
        ({"dropout_p": 1.5}, "from 0 to 1"),
        ({"dropout_p": float("nan")}, "from 0 to 1"),
        ({"dropout_p": torch.tensor(0.1)}, "must be a number"),
        ({"dropout_p": 0.1, "k": X.numpy()}, "k must be a tensor"),
        ({"k": X[:, :2], "enable_gqa": True}, "must divide that of q"),
        ({"k": X[0, 0], "enable_gqa": True}, "a dimension for the heads"),
        ({"scale": torch.ones(())}, "multiply q"),
    ],
)
def test_bad_operands_are_named(device, change, message):
    with pytest.raises(ValueError, match=message):
        sparse_attention(**{"q": X, "k": X, "v": X, "pattern": BAND, **change})


def native_forward(**change):
    x = X.numpy()
    arrays = {
        "q": x,
        "k": x,
        "v": x,
        "out": x.copy(),
        "weights": np.empty((2, 3, 13), np.float32),
        "bias": None,
        "seeds": None,
        "dropout_p": 0.0,
    }
    _native.sparse_attention_forward(**{"table": table(BAND), "scale": 1.0, "threads": 1, **arrays, **change})


@pytest.mark.parametrize("radius", [1, 3], ids=["no tile", "a tile"])
def test_the_extension_refuses_any_index_out_of_range(small_tiles, radius):
    pattern = Pattern.band(5, radius)
    weights = np.empty((2, 3, pattern.pair_count), np.float32)
    native_forward(table=table(pattern), weights=weights)
    for position, value in product(range(len(table(pattern))), [-1, pattern.pair_count + 1, 2**31 - 1]):
        spoiled = table(pattern).copy()
        spoiled[position] = value
        with pytest.raises(ValueError, match="not a valid attention pattern"):
            native_forward(table=spoiled, weights=weights)


@pytest.mark.parametrize(("position", "value"), [(-5, 2), (-1, 20)], ids=["queries", "pairs"])
def test_the_extension_refuses_a_tile_that_starts_in_range_and_ends_outside(small_tiles, position, value):
    spoiled = table(Pattern.band(5, 3)).copy()
    spoiled[position] = value
    with pytest.raises(ValueError, match="a tile is out of range"):
        native_forward(table=spoiled)


@pytest.mark.parametrize(
    ("name", "array"),
    [
        ("k", np.ones((2, 3, 4, 4), np.float32)),
        ("v", np.ones((2, 3, 5, 4), np.float16)),
        ("out", np.ones((2, 3, 5, 8), np.float32)[..., ::2]),
        ("weights", np.ones((2, 3, 14), np.float32)[..., :13]),
        ("bias", np.ones((3, 13), np.float32)),
        ("seeds", np.ones((2, 3, 4), np.float32)),
    ],
)
def test_the_extension_refuses_arrays_that_do_not_fit(name, array):
    with pytest.raises(ValueError, match=f": {name} "):
        native_forward(**{name: array})


def threaded_problem(leading=(1, 1), dtype=torch.float32):
    pattern = random_pattern(700, 450, keys_per_query=6)
    bias = torch.randn(*leading, pattern.pair_count, dtype=dtype)
    operands = [*random_operands(pattern, leading, 64, dtype=dtype), bias]
    return pattern, operands, torch.randn_like(operands[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("leading", [(1, 1), (1, 3), (3, 2)])
def test_any_number_of_threads_gives_the_same_bits(isa, set_threads, leading, dtype):
    pattern, operands, grad_out = threaded_problem(leading, dtype)
    set_threads(1)
    alone = assert_matches_reference(pattern, operands, grad_out)
    for threads in (2, 3, 5):
        set_threads(threads)
        assert_close(with_gradients(on_kernel(pattern), operands, grad_out), alone, rtol=0, atol=0)


@pytest.mark.parametrize(("d", "dv"), [(32, 32), (7, 20), (16, 16), (25, 25)])
@pytest.mark.parametrize("leading", [(1, 2), (1, 3), (5, 3)])
def test_narrow_heads_that_go_in_twos_keep_their_bits_too(isa, set_threads, leading, d, dv):
    pattern = random_pattern(500, 450, keys_per_query=12)
    operands = [*random_operands(pattern, leading, d, dv), torch.randn(*leading, pattern.pair_count)]
    operands[3][:, 1, 5] = 60  # only one of the twins needs a shift
    grad_out = torch.randn(*leading, 500, dv)
    set_threads(1)
    alone = assert_matches_reference(pattern, operands, grad_out)
    for threads in (2, 3, 5):
        set_threads(threads)
        assert_close(with_gradients(on_kernel(pattern), operands, grad_out), alone, rtol=0, atol=0)


@pytest.mark.parametrize("d", [16, 40])
def test_tiles_and_dropout_keep_their_bits_too(isa, set_threads, d):
    pattern = window_with_global_tokens(331, 20, 5)
    operands, grad_out = random_operands(pattern, (1, 3), d), torch.randn(1, 3, 331, d)
    set_threads(1)
    alone = assert_matches_reference(pattern, operands, grad_out, dropout_p=0.3)
    for threads in (2, 5):
        set_threads(threads)
        assert_close(
            with_gradients(on_kernel(pattern, dropout_p=0.3), operands, grad_out), alone, rtol=0, atol=0
        )


@pytest.mark.parametrize("radius", [2, 30])
def test_a_large_score_changes_no_bit_of_other_queries(isa, radius):
    pattern = Pattern.band(40, radius)
    q, k, v = random_operands(pattern)
    before = sparse_attention(q, k, v, pattern)
    q[:, :, 0] *= 1000
    assert torch.equal(sparse_attention(q, k, v, pattern)[:, :, 1:], before[:, :, 1:])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_calls_from_several_threads_and_after_a_fork(set_threads):
    pattern, (q, k, v, _), _ = threaded_problem((1, 2))
    set_threads(2)
    wanted = sparse_attention(q, k, v, pattern).numpy()

    def agrees(_=None):
        return np.array_equal(sparse_attention(q, k, v, pattern).numpy(), wanted)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(agrees, range(100)))
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(not agrees()), daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_only_dense_patterns_without_a_bias_are_handed_over():
    def chosen(length, radius, bias=None):
        x = torch.empty(1, 1, length, 64)
        return backends.choose_backend(Call(x, x, x, bias, None, Pattern.band(length, radius), 1.0))

    assert chosen(256, 256) is dense
    assert chosen(1024, 10) is cpu
    assert chosen(32, 32) is cpu
    assert chosen(256, 256, bias=torch.zeros(1, 1, 256**2)) is cpu


@pytest.mark.parametrize("pattern", [Pattern.causal(160), Pattern.band(160, 70), Pattern.band(160, 160)])
def test_finite_inputs_stay_on_the_dense_kernel(monkeypatch, pattern):
    monkeypatch.delattr(cpu, "forward")
    assert_matches_reference(pattern, random_operands(pattern))


def test_eager_use_imports_no_compiler():
    script = """
import sys, torch
from stagebench import Pattern, sparse_attention
x = torch.ones(2, 1, 9, 4, requires_grad=True)
sparse_attention(x, x[:1], x, Pattern.band(9, 1), torch.zeros(25)).sum().backward()
print({"torch._dynamo", "triton", "sympy", "matplotlib"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
