"""Dropout, grouped queries and scalar biases inside `train`, on every engine."""

import numpy as np
import pytest
import torch
from torch import nn

from stagebench import Pattern, sparse_attention, train

LENGTH = 32
DATA = tuple(torch.randn(2, 20, LENGTH, 4, generator=torch.Generator().manual_seed(0)))


class Grouped(nn.Module):
    """Each seed has a pattern of its own, with tiles and another number of pairs."""

    def __init__(self, dropout_p=0.0, bias_shape=()):
        super().__init__()
        self.project, self.dropout_p = nn.Linear(4, 8 * 4), dropout_p
        self.bias = nn.Parameter(torch.ones(bias_shape))
        self.pattern = Pattern.band(LENGTH, 20) | Pattern.from_mask(torch.rand(LENGTH, LENGTH) < 0.2)

    def forward(self, x):
        q, k, v = self.project(x).unflatten(2, (8, 4)).transpose(1, 2).split([4, 2, 2], 1)
        dropout_p = self.dropout_p if self.training else 0.0
        return sparse_attention(q, k, v, self.pattern, self.bias, dropout_p=dropout_p, enable_gqa=True).sum(1)


def losses_on(engine, seeds=(0, 1, 2), lr=0.02, **settings):
    runs = train(
        lambda: Grouped(**settings),
        DATA,
        lambda model, x, y: (model(x) - y).square().mean(),
        seeds=seeds,
        grid={"lr": [lr]},
        epochs=3,
        batch_size=8,
        engine=engine,
        threads=1,
    )
    assert {run.engine for run in runs} == {engine}
    return np.array([run.losses for run in runs])


@pytest.mark.parametrize("engine", ["native", "vmap"])
@pytest.mark.parametrize("bias_shape", [(), (4, 1)])
def test_grouped_queries_and_a_scalar_bias_train_as_on_eager(engine, bias_shape):
    got, wanted = (losses_on(each, bias_shape=bias_shape) for each in (engine, "eager"))
    np.testing.assert_allclose(got, wanted, rtol=1e-4)


def test_dropout_on_vmap_does_not_depend_on_the_stack():
    together = losses_on("vmap", dropout_p=0.5)
    np.testing.assert_allclose(together[1:], losses_on("vmap", (1, 2), dropout_p=0.5), rtol=1e-4)


@pytest.mark.parametrize("engine", ["native", "vmap"])
def test_dropout_adds_as_much_noise_as_on_eager(engine):
    clean = losses_on("eager", lr=0.0).mean()
    added, wanted = (losses_on(each, lr=0.0, dropout_p=0.8).mean() - clean for each in (engine, "eager"))
    assert wanted > 0.1 * clean
    assert added == pytest.approx(wanted, rel=0.15)
