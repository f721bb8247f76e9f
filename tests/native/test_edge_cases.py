"""Steps that a compiler easily gets wrong. Each must stay on the native engine and match a plain loop."""

import pytest
import torch
from torch import nn

from tests.native.corpus import Net
from tests.training.plain import assert_losses, assert_states, loop, mse, short, table


def assert_trains_like_the_loop(make_model, data, loss=mse, **options):
    (run,) = short(make_model, data, loss, engine="native", **options)
    model, losses = loop(make_model, data, loss, **options)
    assert_losses(run.losses, losses)
    assert_states(run.model, model)


@pytest.mark.parametrize("writes", [lambda rows: rows > 1, lambda rows: rows == 1], ids=["full", "short"])
def test_a_buffer_that_one_batch_size_writes_varies_for_the_other(writes):
    def forward(net, x):
        if writes(len(x)):
            net.scale.lerp_(x.square().mean(0), 0.5)
        return net.head(x / net.scale.sqrt())

    def make_model():
        model = Net(forward, head=nn.Linear(4, 2))
        model.register_buffer("scale", torch.full((4,), 9.0))
        return model

    assert_trains_like_the_loop(make_model, table(41), epochs=3)
