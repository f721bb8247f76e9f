import pytest
import torch
from torch import nn
from torch.testing import assert_close

from stagebench_kernels.attention import Pattern, SparseSelfAttention

PATTERN = Pattern.band(9, 2).to_causal()


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("shape", [(4, 9, 12), (9, 12)])
def test_it_loads_and_matches_multihead_attention(shape, bias):
    dense, sparse = (
        nn.MultiheadAttention(12, 3, bias=bias, batch_first=True),
        SparseSelfAttention(12, 3, PATTERN, bias),
    )
    for parameter in dense.parameters():
        nn.init.normal_(parameter, std=0.3)
    sparse.load_state_dict(dense.state_dict())
    x, pair_bias = torch.randn(shape), torch.randn(PATTERN.pair_count)
    mask = torch.full((9, 9), -torch.inf).masked_scatter(PATTERN.to_mask(), pair_bias)
    outs = [sparse(x, pair_bias), dense(x, x, x, attn_mask=mask)[0]]
    assert_close(*outs)
    for out in outs:
        out.square().mean().backward()
    assert_close(*({name: p.grad for name, p in module.named_parameters()} for module in (sparse, dense)))


def test_one_seed_gives_both_modules_the_same_weights():
    sparse = SparseSelfAttention(12, 3, PATTERN)
    torch.manual_seed(0)
    assert_close(sparse.state_dict(), nn.MultiheadAttention(12, 3).state_dict(), rtol=0, atol=0)


def test_bad_sizes_are_named():
    with pytest.raises(ValueError, match="num_heads 5"):
        SparseSelfAttention(12, 5, PATTERN)
    with pytest.raises(ValueError, match=r"not \[9, 11\]"):
        SparseSelfAttention(12, 3, PATTERN)(torch.ones(9, 11))
