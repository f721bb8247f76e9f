import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from torch import nn

from tests.native.harness import assert_matches_autograd, native_step, weighed

SHAPE = (8, 5000)


def drawn(draw, shape=SHAPE, **options):
    """The gradient of w in sum(w * draw(ones)) is what was drawn."""
    model = nn.ParameterList([torch.ones(shape)])
    loss = lambda model, x: (model[0] * draw(x)).sum()  # noqa: E731
    return native_step(model, loss, (torch.ones(shape),), **options)[1][0]


@pytest.mark.parametrize(
    ("draw", "distribution"),
    [
        (torch.rand_like, stats.uniform()),
        (lambda x: torch.empty_like(x).uniform_(-2, 1), stats.uniform(-2, 3)),
        (lambda x: torch.randn(x.shape), stats.norm()),
        (lambda x: torch.normal(x, 3.0), stats.norm(1, 3)),
    ],
)
def test_continuous_draws_have_their_distribution(draw, distribution, isa):
    assert stats.kstest(drawn(draw).flatten(), distribution.cdf).pvalue > 0.001


@pytest.mark.parametrize(
    ("draw", "chances"),
    [
        (lambda x: F.dropout(x, 0.2), {0: 0.2, 1.25: 0.8}),
        (lambda x: torch.bernoulli(x * 0.3), {0: 0.7, 1: 0.3}),
        (lambda x: torch.randint(2, 6, x.shape), dict.fromkeys(range(2, 6), 0.25)),
        (lambda x: torch.randint(high=2, size=x.shape, dtype=x.dtype, device=x.device), {0: 0.5, 1: 0.5}),
    ],
)
def test_discrete_draws_have_their_distribution(draw, chances, isa):
    values, counts = np.unique(drawn(draw), return_counts=True)
    assert values.tolist() == list(chances)
    assert stats.chisquare(counts, counts.sum() * np.array(list(chances.values()))).pvalue > 0.001


def test_every_permutation_is_as_likely():
    orders = [drawn(lambda x: torch.randperm(3), (1, 3), key=key)[0].tolist() for key in range(240)]
    found, counts = np.unique(orders, axis=0, return_counts=True)
    assert np.sort(found).tolist() == [[0, 1, 2]] * 6
    assert stats.chisquare(counts).pvalue > 0.001


def test_neighbours_calls_and_keys_are_uncorrelated():
    first, other_key = (drawn(torch.rand_like, key=key).flatten() for key in (0, 1))
    second_call = drawn(lambda x: torch.rand_like(x) * 0 + torch.rand_like(x)).flatten()
    correlations = np.corrcoef([first, other_key, second_call, first.roll(1), first.roll(16)])
    assert np.abs(correlations - np.eye(5)).max() < 4 / len(first) ** 0.5


def test_a_mask_is_the_same_for_any_slicing_and_instruction_set(isa, monkeypatch):
    sliced = drawn(F.dropout, slices=4)
    monkeypatch.delenv("STAGEBENCH_ISA")
    assert torch.equal(sliced, drawn(F.dropout))


@pytest.mark.parametrize("causal", [False, True])
def test_attention_dropout_differentiates_with_the_mask_that_it_drew(causal, isa):
    """The engine's own check turns dropout off, so only this sees that path."""
    shape, pairs = (2, 2, 37, 6), (2, 2, 37, 37)
    mask = drawn(lambda x: F.dropout(x, 0.3), pairs).mT  # the same stream, as attention lays it out
    future = torch.full(pairs[2:], -torch.inf if causal else 0.0).triu(1)
    torch.manual_seed(0)
    model = nn.ParameterList(torch.randn(shape) for _ in range(3))

    def loss(given, x):
        q, k, v = given[0] + x, given[1], given[2]
        if given is model:
            return weighed(F.scaled_dot_product_attention(q, k, v, dropout_p=0.3, is_causal=causal))
        return weighed(((q @ k.mT / 6**0.5 + future).softmax(-1) * mask) @ v)

    assert_matches_autograd(model, loss, (torch.randn(shape),), slices=2)
