"""The handover to SDPA. Without a GPU it is called directly, on CPU tensors."""

import math

import pytest
import torch
from torch.testing import assert_close

from stagebench_kernels.attention import Pattern, handover, sparse_attention
from stagebench_kernels.attention.call import Call
from tests.attention.checks import on_reference, random_operands, with_gradients

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDE = Pattern.band(160, 100)


def handed_over(pattern):
    def attend(q, k, v):
        call = Call(q, k, v, None, None, pattern, 0.3)
        assert handover.accepts(call)
        out = sparse_attention(q, k, v, pattern, scale=0.3) if q.is_cuda else handover.attend(call)
        assert "Guard" in out.grad_fn.name()
        return out

    return attend


@pytest.mark.parametrize("pattern", [WIDE, Pattern.causal(256), Pattern.band(128, 128)])
@pytest.mark.parametrize("first", [0.5, math.nan])
def test_it_matches_the_reference_even_if_a_gradient_is_nan(pattern, first):
    operands = random_operands(pattern, (1, 1), device=DEVICE)
    grad_out = torch.randn_like(operands[0])
    grad_out[0, 0, 0, 0] = first
    got, wanted = (
        with_gradients(f, operands, grad_out) for f in (handed_over(pattern), on_reference(pattern, 0.3))
    )
    assert_close(got, wanted, equal_nan=True, rtol=1e-5, atol=1e-5)


def test_second_derivatives():
    q, k, v = random_operands(WIDE, (1, 1), device=DEVICE, requires_grad=True)

    def curvature(attend):
        (slope,) = torch.autograd.grad(attend(q, k, v).sin().sum(), q, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), (q, k, v))

    assert_close(curvature(handed_over(WIDE)), curvature(on_reference(WIDE, 0.3)))


@pytest.mark.parametrize(
    ("spoiled", "value"), [(0, math.nan), (1, math.inf), (1, 1e4), (2, math.nan), (2, 3e38)]
)
def test_operands_that_sdpa_would_spread_or_blur_are_kept(spoiled, value):
    operands = random_operands(WIDE, device=DEVICE)
    operands[spoiled][0, 1, 7, 2] = value
    assert not handover.accepts(Call(*operands, None, None, WIDE, 0.3))


def test_sparse_patterns_empty_queries_biases_and_stacks_are_kept():
    assert not handover.is_dense(Pattern.band(1000, 100))
    assert not handover.is_dense(Pattern.band(64, 64))
    assert not handover.is_dense(Pattern(WIDE.pairs, (161, 160)))
    q, k, v = random_operands(WIDE, device=DEVICE)
    assert not handover.accepts(Call(q, k, v, q.new_zeros(1, 2, WIDE.pair_count), None, WIDE, 0.3))
    assert not torch.vmap(lambda q: torch.tensor(handover.accepts(Call(q, k, v, None, None, WIDE, 0.3))))(
        q[None]
    )
