"""Every kernel against the reference: each instruction set, the dense handover and Triton."""

import math
import mmap

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

from stagebench_kernels.attention import Pattern, sparse_attention
from tests.attention.checks import (
    assert_matches_reference,
    on_kernel,
    on_reference,
    random_operands,
    random_pattern,
    window_with_global_tokens,
    with_gradients,
)

pytestmark = pytest.mark.usefixtures("small_tiles")


def test_the_reference_is_masked_attention():
    pattern = random_pattern(13, 9, keys_per_query=2)
    assert not pattern.to_mask().any(1).all()
    operands = [*random_operands(pattern, (2, 3), 5, 7), torch.randn(3, pattern.pair_count)]
    operands, grad_out = [x.double() for x in operands], torch.randn(2, 3, 13, 7).double()

    def masked(q, k, v, bias):
        mask = bias.new_full((3, 13, 9), -math.inf)
        mask[:, pattern.to_mask()] = bias
        return scaled_dot_product_attention(q, k, v, mask, scale=0.7)

    torch.testing.assert_close(
        with_gradients(on_reference(pattern, 0.7), operands, grad_out),
        with_gradients(masked, operands, grad_out),
    )


@st.composite
def problems(draw, longest, dtypes):
    torch.manual_seed(draw(st.integers(0, 1000)))
    queries, keys = draw(st.integers(1, longest)), draw(st.integers(1, longest))
    # Each query has a density of its own, so empty, short and full rows mix.
    densities = torch.rand(queries, 1) ** draw(st.sampled_from([0.2, 2, 8]))
    mask = torch.rand(queries, keys) < densities
    for _ in range(draw(st.integers(0, 2))):  # blocks, which give tiles
        top, left = draw(st.integers(0, queries // 2)), draw(st.integers(0, keys // 2))
        mask[top : top + draw(st.integers(4, longest)), left : left + draw(st.integers(4, longest))] = True
    pattern = Pattern.from_mask(mask)
    leading = draw(st.integers(1, 2)), draw(st.integers(1, 3))
    sizes = st.integers(1, draw(st.sampled_from([32, 140])))  # narrow heads go two at a time
    d, dv = draw(sizes), draw(st.none() | sizes)
    dtype = draw(st.sampled_from(dtypes))
    operands = random_operands(pattern, leading, d, dv, dtype=dtype)
    if draw(st.booleans()):
        operands = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in operands]
    if draw(st.booleans()):
        operands.append(torch.randn(leading[1], pattern.pair_count, dtype=dtype))
    return pattern, operands


@settings(max_examples=60)
@given(
    problem=problems(80, [torch.float32, torch.float32, torch.float64]), dropout_p=st.sampled_from([0, 0.3])
)
def test_random_problems_on_the_cpu(isa, problem, dropout_p):
    assert_matches_reference(*problem, slack=3, dropout_p=dropout_p)


@settings(max_examples=8, phases=[Phase.generate])  # shrinking takes minutes in the interpreter
@given(
    problem=problems(14, [torch.float32, torch.float16, torch.bfloat16]), dropout_p=st.sampled_from([0, 0.3])
)
def test_random_problems_on_triton(triton_device, problem, dropout_p):
    pattern, operands = problem
    # In half types, a score's gradient carries the roundings of its query's dv results.
    slack = 2 if operands[0].dtype == torch.float32 else max(2, operands[2].shape[3] ** 0.5)
    assert_matches_reference(
        pattern, [x.to(triton_device) for x in operands], slack=slack, dropout_p=dropout_p
    )


@pytest.mark.parametrize(("d", "dv"), [(24, 24), (61, 64), (100, 7)])
def test_heads_large_enough_to_be_prefetched(isa, d, dv):
    pattern = random_pattern(901, 333, keys_per_query=2)
    assert_matches_reference(pattern, random_operands(pattern, (1, 1), d, dv))


@pytest.mark.parametrize(
    "pattern",
    [
        window_with_global_tokens(129, 14, 3),
        Pattern.from_mask(
            torch.block_diag(torch.ones(50, 50), torch.ones(1, 1), torch.ones(76, 76))
        ).to_causal(),
        Pattern.from_mask(torch.ones(70, 37).triu(-40)),
    ],
    ids=["window and global tokens", "causal blocks", "more queries than keys"],
)
@pytest.mark.parametrize("extras", [False, True], ids=["plain", "bias and dropout"])
def test_patterns_with_tiles(device, pattern, extras):
    operands = random_operands(pattern, (1, 1), 24, device=device)
    operands += [torch.randn(pattern.pair_count, device=device)] * extras
    assert_matches_reference(pattern, operands, dropout_p=0.25 * extras)


@pytest.mark.parametrize("dropout_p", [0.1, 0.5, 1])
def test_dropout_hits_weights_independently_and_keeps_their_mean(dropout_p):
    n = 300
    q = torch.zeros(2, n, n)  # equal weights, which the identity as v shows
    weights = sparse_attention(q, q, torch.eye(n), Pattern.band(n, n), dropout_p=dropout_p)
    kept = weights > 0
    torch.testing.assert_close(weights * (1 - dropout_p), kept / n)
    assert kept.float().mean() == pytest.approx(1 - dropout_p, abs=0.004)
    for axis in range(3):
        both = kept & kept.roll(1, axis)
        assert both.float().mean() == pytest.approx((1 - dropout_p) ** 2, abs=0.006)
    again = sparse_attention(q, q, torch.eye(n), Pattern.band(n, n), dropout_p=dropout_p)
    assert torch.equal(again, weights) == (dropout_p == 1)


@pytest.mark.parametrize(("k_heads", "v_heads", "batch"), [(2, 2, 2), (1, 3, 1)])
def test_grouped_queries_equal_repeated_keys_and_values(device, k_heads, v_heads, batch):
    pattern = Pattern.band(5, 1)
    shapes = (
        (2, 6, 5, 4),
        (batch, k_heads, 5, 4),
        (batch, v_heads, 5, 3),
        (6, pattern.pair_count),
        (2, 6, 5, 3),
    )
    *operands, grad_out = (torch.randn(shape, device=device) for shape in shapes)

    def grouped(q, k, v, bias):
        torch.manual_seed(1)
        return sparse_attention(q, k, v, pattern, bias, dropout_p=0.2, enable_gqa=True)

    def repeated(q, k, v, bias):
        k, v = (x.repeat_interleave(6 // x.shape[1], 1) for x in (k, v))
        return on_reference(pattern, dropout_p=0.2)(q, k, v, bias)

    torch.testing.assert_close(*(with_gradients(f, operands, grad_out) for f in (grouped, repeated)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("tiled", [False, True])
def test_half_precision(device, dtype, tiled):
    pattern = Pattern.band(70, 20) if tiled else random_pattern(19, 17)
    assert_matches_reference(pattern, random_operands(pattern, d=24, dtype=dtype, device=device))


@pytest.mark.parametrize(
    "shape",
    [
        lambda pairs: (pairs,),
        lambda pairs: (3, pairs),
        lambda pairs: (2, 1, pairs),
        lambda pairs: (),
        lambda pairs: (3, 1),
    ],
)
def test_a_bias_and_a_scale(device, shape):
    pattern = random_pattern(9, 11, keys_per_query=2)
    bias = torch.randn(shape(pattern.pair_count), device=device)
    assert_matches_reference(pattern, [*random_operands(pattern, (2, 3), device=device), bias], scale=-0.6)


@pytest.mark.parametrize("radius", [1, 7], ids=["no tiles", "tiles"])
def test_a_bias_of_minus_infinity_removes_pairs_and_whole_queries(device, radius):
    pattern = Pattern.band(9, radius)
    queries, keys = pattern.pairs
    kept = (queries != 4) & (keys != 0)
    operands = random_operands(pattern, device=device)
    out = assert_matches_reference(pattern, [*operands, kept.float().log().to(device)])[0]
    torch.testing.assert_close(out, sparse_attention(*operands, Pattern(pattern.pairs[:, kept], (9, 9))))


@pytest.mark.parametrize("keys", [0, 2, 40])
def test_a_query_with_no_keys_gets_a_zero_row_and_finite_gradients(device, keys):
    mask = torch.zeros(13, 41, dtype=torch.bool)
    mask[[0, 3, *range(5, 13)], :keys] = True
    pattern = Pattern.from_mask(mask)
    out, *grads = assert_matches_reference(pattern, random_operands(pattern, device=device))
    assert not out[:, :, [1, 2, 4]].any()
    assert all(grad.isfinite().all() for grad in grads)


@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf, 3e38])
@pytest.mark.parametrize("spoiled", [1, 2], ids=["key", "value"])
def test_a_key_that_nobody_attends_to_has_no_effect(device, spoiled, poison):
    mask = torch.ones(9, 9, dtype=torch.bool)  # large enough for tiles
    mask[:, 0] = False
    pattern = Pattern.from_mask(mask)
    operands, grad_out = random_operands(pattern, device=device), torch.randn(1, 2, 9, 8, device=device)
    clean = with_gradients(on_kernel(pattern), operands, grad_out)
    operands[spoiled][:, :, 0] = poison
    torch.testing.assert_close(with_gradients(on_kernel(pattern), operands, grad_out), clean)
    assert not clean[1 + spoiled][:, :, 0].any()


@pytest.mark.parametrize("spoiled", range(4), ids=["query", "key", "value", "grad_out"])
@pytest.mark.parametrize("radius", [1, 5], ids=["no tiles", "tiles"])
def test_nan_reaches_exactly_what_depends_on_it(device, spoiled, radius):
    pattern = Pattern.band(20, radius)
    *operands, grad_out = tensors = [torch.randn(1, 1, 20, 8, device=device) for _ in range(4)]
    tensors[spoiled][0, 0, 5, 3] = math.nan
    got = with_gradients(on_kernel(pattern), operands, grad_out)
    torch.testing.assert_close(got, with_gradients(on_reference(pattern), operands, grad_out), equal_nan=True)
    assert got[1].isnan().any()


@pytest.mark.parametrize(
    ("queries", "keys", "d"), [(1, 1, 1), (127, 127, 6), (129, 129, 24), (129, 5, 1), (1, 127, 24)]
)
def test_odd_lengths_and_head_sizes(device, queries, keys, d):
    pattern = random_pattern(queries, keys, keys_per_query=1.5)
    assert_matches_reference(pattern, random_operands(pattern, (1, 1), d, device=device))


def test_a_transposed_v_and_the_stride_0_gradient_of_a_sum(device):
    pattern = random_pattern(11, 11)
    q, k, v = random_operands(pattern, device=device)
    grad_out = torch.ones((), device=device).expand(q.shape)
    assert_matches_reference(pattern, [q, k, v.mT.contiguous().mT], grad_out)


def test_views_of_one_projection_and_a_key_shared_by_all_heads(device):
    pattern = random_pattern(7, 7)
    q, k, v = torch.randn(2, 7, 3, 2, 6, device=device).permute(2, 0, 3, 1, 4)
    out = assert_matches_reference(pattern, [q, k[:, :1], v])[0]
    assert out.transpose(1, 2).is_contiguous()


def test_an_edge_listed_twice_counts_once(device):
    pattern = Pattern.from_edge_index([[0, 1, 1], [0, 0, 0]], 2)
    v = torch.tensor([[0.0], [1.0]], device=device)
    assert sparse_attention(v * 0, v * 0, v, pattern).tolist() == [[0.5], [0.0]]


@pytest.mark.parametrize("offset", [-100, -0.4, 0.4, 100])
@pytest.mark.parametrize("tiled", [False, True])
def test_scores_near_1e4_and_near_the_end_of_the_unshifted_range(device, offset, tiled):
    # Eighths keep the scores exact, so that the softmax alone is tested.
    pattern = Pattern.band(41, 30) if tiled else random_pattern(21, 21)
    q, k, v = ((8 * x).round() / 8 for x in random_operands(pattern, d=4, device=device))
    q[..., 0], k[..., 0] = 100, round(8 * offset) / 8
    q[:, :, ::3, 0] = 0
    assert_matches_reference(pattern, [q, k, v], scale=1.0, slack=100 if abs(offset) > 1 else 10)


def test_scores_of_both_signs_near_1e4_pick_one_key(device):
    k = torch.tensor([[-100.0], [100.0], [99.0]], device=device)
    q, v = k[:2], torch.randn(3, 1, device=device)
    out = assert_matches_reference(Pattern.from_mask(torch.ones(2, 3)), [q, k, v])[0]
    assert torch.equal(out, v[:2])


@pytest.mark.parametrize("far", range(3), ids=["batch", "head", "position"])
@pytest.mark.parametrize("length", [3, 9], ids=["no tiles", "tiles"])
def test_offsets_beyond_2_to_the_31(device, far, length):
    size = 2**31 + 2**12
    if device == "cuda":
        memory = torch.empty(size, device=device)
    else:  # Only the pages that are touched exist.
        flags = mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0)
        memory = torch.frombuffer(mmap.mmap(-1, 4 * size, flags=flags), dtype=torch.float32)
    shape, strides = [1, 1, length, 4], [0, 0, 4, 1]
    shape[far], strides[far] = (length, 2**31 // (length - 1)) if far == 2 else (3, 2**30)
    *operands, grad_out = (memory.as_strided(shape, strides, 64 * i).normal_() for i in range(4))
    assert_matches_reference(Pattern.band(length, length - 2), operands, grad_out)
