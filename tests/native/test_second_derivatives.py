"""`torch.autograd.grad` inside a loss."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Variable, grad

from stagebench_kernels.errors import InputError
from tests.native.corpus import Net
from tests.native.harness import assert_function_matches, weighed
from tests.native.tables import TABLE
from tests.native.test_edge_cases import assert_trains_like_the_loop
from tests.training.plain import assert_losses, loop, mse, short, table

GRID = torch.linspace(-1, 1, 20).reshape(5, 4)


def net(activation=nn.Tanh):
    return lambda: nn.Sequential(
        nn.Linear(4, 9), activation(), nn.Linear(9, 9), activation(), nn.Linear(9, 2)
    )


def slope(u, x):
    return grad(u, x, torch.ones_like(u), create_graph=True)[0]


def poisson(model, x, y):
    u = model(x.requires_grad_())[:, 0]
    first = slope(u, x)
    laplacian = sum(slope(first[:, axis], x)[:, axis] for axis in range(4))
    return F.mse_loss(laplacian, y[:, 0]) + F.mse_loss(u, y[:, 1])


def burgers(model, batch, y):
    x, t = batch[:, :1].requires_grad_(), batch[:, 1:2].clone()
    t.requires_grad = True
    u = model(torch.cat([x, t, batch[:, 2:]], 1))[:, :1]
    u_x, u_t = grad(u.sum(), [x, t], create_graph=True)
    return (u_t + u * u_x - 0.1 * slope(u_x, x)).square().mean() + mse(model, batch, y)


def third_order(model, x, y):
    x = x.detach().requires_grad_(True)
    return F.mse_loss(slope(slope(slope(model(x), x)[:, 0], x)[:, 0], x)[:, :2] + model(x), y)


def by_slices(model, x, y):
    left, right = x.requires_grad_().chunk(2, 1)
    u = model(torch.cat([left, right * 2], 1))
    return F.mse_loss(slope(u, left) - slope(u, right) + u, y)


def on_a_grid(model, x, y):
    made, kept = torch.linspace(0, 1, 12, requires_grad=True), GRID[1:].detach().requires_grad_()
    residuals = slope(model(made.view(3, 4) ** 2), made), slope(model(kept), kept)
    return mse(model, x, y) + sum(each.square().mean() for each in residuals)


def penalty(model, x, y):
    mixed = (0.3 * x + 0.7 * x.flip(0)).requires_grad_()
    return mse(model, x, y) + (slope(model(mixed), mixed).norm(dim=1) - 1).square().mean()


def old_style(model, x, y):
    features = Variable(model(x).repeat(1, 2), requires_grad=True)
    return mse(model, x, y) + slope(model(features), features).square().mean() * Variable(model(x)).mean()


def by_weights(model, x, y):
    loss = mse(model, x, y)
    return loss + sum(g.square().sum() for g in grad(loss, list(model.parameters()), create_graph=True))


def by_activations(model, x, y):
    hidden = model[:2](x)
    out = model[2:](hidden)
    return F.mse_loss(out, y) + grad(out, hidden, out, create_graph=True)[0].square().mean()


def adversarial(model, x, y):
    probe = x.clone().requires_grad_()
    (direction,) = grad(mse(model, probe, y), probe)
    return mse(model, x + 0.1 * direction / direction.norm(), y)


LOSSES = [
    poisson,
    burgers,
    third_order,
    by_slices,
    on_a_grid,
    penalty,
    old_style,
    by_weights,
    by_activations,
    adversarial,
]


@pytest.mark.parametrize("loss", LOSSES)
def test_a_loss_with_gradients_inside_matches_the_loop(loss):
    assert_trains_like_the_loop(net(), table(27), loss)


@pytest.mark.parametrize(
    "activation", [nn.ReLU, nn.LeakyReLU, lambda: nn.LayerNorm(9)], ids=["relu", "leaky", "norm"]
)
def test_a_gradient_penalty_through_other_layers(activation):
    assert_trains_like_the_loop(net(activation), table(27), penalty)


def test_collocation_points_may_be_drawn():
    def loss(model, x, y):
        points = torch.rand(32, 4, requires_grad=True)
        return (slope(model(points), points) - 1).square().mean()

    (run,) = short(net(), loss=loss, engine="native", epochs=30)
    assert run.engine == "native" and run.losses[-1] < 0.02 * run.losses[0]


# PyTorch itself has no second derivative for hardsigmoid, for bags, or for a product of several zeros.
ONCE_ONLY = [name for name in TABLE if "attention" in name and "learned" not in name] + ["hardsigmoid"]
ONCE_ONLY += [name for name in TABLE if name.startswith(("embedding_bag", "scatter_reduce prod"))]


@pytest.mark.parametrize("name", [name for name in TABLE if name not in ONCE_ONLY])
def test_a_call_has_the_second_derivatives_of_autograd(name):
    function, shapes = TABLE[name]

    def slopes(*arguments):
        value = weighed(function(*arguments))
        found = grad(
            value * value.cos().detach() + value.sin(), arguments, create_graph=True, allow_unused=True
        )
        return (*arguments, *(each for each in found if each is not None))

    assert_function_matches(slopes, shapes, tolerance=2e-4)


def recurrent():
    return Net(lambda net, x: net.layer(x[..., None])[1][0], layer=nn.GRU(1, 2, batch_first=True))


def attending():
    def forward(net, x):
        h = x.view(-1, 2, 2)
        return net.layer(h, h, h)[0].sum(1)

    return Net(forward, layer=nn.MultiheadAttention(2, 1, batch_first=True))


def overlapping(model, x, y):
    part = x.requires_grad_()[:, :2]
    u = model(x) * part
    return F.mse_loss(slope(u, part), y)


OUTSIDE = GRID.clone().requires_grad_()


def outside(model, x, y):
    return mse(model, x, y) + grad(model(OUTSIDE).sum(), OUTSIDE, create_graph=True)[0].sum()


@pytest.mark.parametrize(
    ("make_model", "loss", "reason"),
    [
        (recurrent, penalty, "the gradient of a recurrent layer cannot be differentiated again"),
        (attending, penalty, "the gradient of attention cannot be differentiated again"),
        (net(), overlapping, "also reads through another tensor"),
        (net(), outside, "outside the model takes a gradient: `OUTSIDE`"),
    ],
)
def test_what_cannot_be_recorded_is_named_and_trains_on_eager(make_model, loss, reason):
    with pytest.raises(InputError, match=reason):
        short(make_model, loss=loss, engine="native")
    (run,) = short(make_model, loss=loss, seeds=[0])
    assert run.engine == "eager"
    assert_losses(run.losses, loop(make_model, loss=loss)[1])


def test_a_first_gradient_may_pass_a_recurrent_layer():
    assert_trains_like_the_loop(recurrent, table(), adversarial)


def test_what_native_lacks_is_not_stacked_wrongly():
    def make_model():
        return Net(lambda net, x: net.layer(x.double().float()).tanh(), layer=nn.Linear(4, 2))

    for run in short(make_model, loss=penalty, seeds=range(8)):
        assert_losses(run.losses, loop(make_model, loss=penalty, seed=run.seed)[1])
