import copy
import math
import pickle

import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from stagebench_kernels.attention import Pattern
from stagebench_kernels.attention.pattern import table

masks = arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=9))


@pytest.mark.filterwarnings("ignore:Sparse")
@given(masks)
def test_every_form_of_a_mask_gives_its_sorted_pairs(mask):
    dense = torch.from_numpy(mask)
    forms = [mask, mask.tolist(), dense, dense.bfloat16(), dense.to_sparse(), dense.float().to_sparse_csr()]
    for form in [*forms, scipy.sparse.csc_array(0.5 * mask), scipy.sparse.coo_matrix(mask)]:
        pattern = Pattern.from_mask(form)
        assert torch.equal(pattern.pairs, dense.nonzero().T)
        assert torch.equal(pattern.to_mask(), dense)
        assert pattern.density == mask.mean()


@pytest.mark.parametrize(
    ("pattern", "tiles"),
    [
        (Pattern.causal(50), sum(range(12))),
        (Pattern.band(24, 24), 36),
        (Pattern.band(99, 8), 0),  # too few for each query
    ],
)
def test_the_table_counts_the_full_squares_as_tiles(pattern, tiles):
    assert table(pattern)[3] == tiles


def test_tiles_leave_out_squares_that_lack_a_pair():
    mask = np.ones((40, 41), bool)
    mask[[0, 7, 22], [0, 7, 9]] = False
    assert table(Pattern.from_mask(mask))[3] == 97


def test_a_stored_zero_does_not_attend():
    stored = scipy.sparse.coo_array(([1, 0], ([0, 1], [1, 0])), shape=(2, 2))
    assert Pattern.from_mask(stored).pairs.tolist() == [[0], [1]]


def test_an_edge_index_has_keys_above_queries_and_duplicates_merge():
    pattern = Pattern.from_edge_index(torch.tensor([[2, 0, 2, 1], [1, 2, 1, 1]]), 3)
    assert pattern.pairs.tolist() == [[1, 1, 2], [1, 2, 0]]


def test_positions_whose_product_passes_2_to_the_31():
    pairs = np.array([[99_999, 70_000], [5, 99_999]], dtype=np.int32)
    assert Pattern(pairs, (100_000, 100_000)).pairs.tolist() == [[70_000, 99_999], [99_999, 5]]


@given(st.integers(0, 9), st.integers(0, 12))
def test_band_causal_and_union(n, radius):
    ahead = torch.arange(n) - torch.arange(n)[:, None]
    band, causal = Pattern.band(n, radius), Pattern.causal(n)
    assert torch.equal(band.to_mask(), ahead.abs() <= radius)
    assert torch.equal(causal.to_mask(), ahead <= 0)
    assert torch.equal(band.to_causal().to_mask(), band.to_mask().tril())
    assert torch.equal((band | causal).to_mask(), ahead <= radius)


def test_a_pattern_is_a_value():
    pattern = Pattern.band(4, 1)
    pattern.pairs.zero_()
    assert {pattern, Pattern.band(4, 1), copy.deepcopy(pattern), pickle.loads(pickle.dumps(pattern))} == {
        pattern
    }
    assert pattern != Pattern(pattern.pairs, (4, 5))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            lambda: Pattern.from_edge_index([[0, 7], [1, 2]], 7),
            r"key index 7 \(pair 1\) is out of range for 7",
        ),
        (lambda: Pattern.from_edge_index([[0], [-1]], 7), "query index -1"),
        (lambda: Pattern.from_edge_index([[0, 1]] * 3, 7), r"\[2, pairs\], not \[3, 2\]"),
        (lambda: Pattern.from_edge_index([[0, 1], [2]], 7), "same length"),
        (lambda: Pattern.from_edge_index([[0.5], [1]], 7), "integers"),
        (lambda: Pattern.from_mask(torch.ones(2, 3, 3)), r"\[queries, keys\]"),
        (lambda: Pattern.from_mask([[0, -math.inf]]), "additive mask"),
        (lambda: Pattern.from_mask(torch.tensor([[0, -math.inf]]).to_sparse()), "additive mask"),
        (lambda: Pattern.band(4, -1), "radius"),
        (lambda: Pattern.causal(2.5), "whole number"),
        (lambda: Pattern.causal(2**17), "number of pairs"),
        (lambda: Pattern.band(2**31, 1), "length"),
        (lambda: Pattern.band(4, 1) | Pattern.band(5, 1), "shapes"),
    ],
)
def test_bad_input_is_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_a_drawing_shows_the_pairs(tmp_path):
    pattern = Pattern.causal(5)
    cells = pattern.draw(tmp_path / "causal.png").axes[0].images[0].get_array()
    assert (cells == pattern.to_mask().numpy()).all()
    assert (tmp_path / "causal.png").read_bytes().startswith(b"\x89PNG")
    assert (Pattern.band(100_000, 0).draw().axes[0].images[0].get_array() == np.eye(256)).all()
