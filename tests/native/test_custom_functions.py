"""A custom autograd.Function becomes instructions, forward and backward."""

import pytest
import torch
from torch import nn
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from stagebench_kernels.errors import Unsupported
from tests.native.harness import assert_function_matches, assert_matches_autograd, bound, weighed
from tests.training.plain import assert_losses, loop, mlp, short, table


def function(forward, backward, **others):
    methods = {"forward": forward, "backward": backward, **others}
    return type("Custom", (Function,), {name: staticmethod(each) for name, each in methods.items()}).apply


class Spike(Function):
    @staticmethod
    def forward(ctx, x, slope):
        ctx.save_for_backward(x)
        ctx.slope = slope
        return (x > 0).float()

    @staticmethod
    @once_differentiable
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        return gradient / (1 + ctx.slope * x.abs()) ** 2, None


class Affine(Function):
    """Its bias gets a gradient of the result's shape, which autograd sums."""

    @staticmethod
    def forward(x, weight, bias):
        return x @ weight.sign() + bias

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs[:2])

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        by_weight = x.T @ gradient if ctx.needs_input_grad[1] else None
        by_weight[weight.abs() > 1] = 0
        return gradient @ weight.T, by_weight, gradient


class Several(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_non_differentiable(sign := x.sign())
        return x.sin(), "text", x.cos(), sign, x.argmax(1)

    @staticmethod
    def backward(ctx, first, text, unused, by_sign, by_position):
        assert text is None
        return 2 * first + unused + 1


class Exp(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(result := x.exp())
        return result

    @staticmethod
    def backward(ctx, gradient):
        return reverse(2 * gradient * ctx.saved_tensors[0])


reverse = function(lambda ctx, x: x.view_as(x), lambda ctx, gradient: -0.5 * gradient)
spectral = function(lambda ctx, x: torch.fft.fft(x).real, lambda ctx, g: torch.fft.ifft(g).real)


def second_derivative(x):
    return torch.autograd.grad(Exp.apply(x).sin().sum(), x, create_graph=True)[0]


CASES = {
    "a surrogate gradient": (lambda x, w: Spike.apply(x @ w, 5.0) + x @ w, (4, 3), (3, 5)),
    "a reversed gradient": (lambda x: reverse(x) * x, (4, 3)),
    "the argument itself": (lambda x: function(lambda _, x: x, lambda _, g: g.clamp(0, 0.1))(x) + x, (4, 3)),
    "a separate context": (Affine.apply, (4, 3), (3, 5), (5,)),
    "several results": (lambda x: (found := Several.apply(x))[0] * found[3] + found[4][:, None], (4, 3)),
    "a second derivative": (second_derivative, (4, 3)),
    "foreign calls inside": (spectral, (4, 6)),
    "without a gradient": (lambda x: x * reverse(x.detach()) + reverse(torch.ones(3)), (4, 3)),
    "no gradient for one": (
        lambda x, w: function(lambda _, x, w: x * w, lambda _, g: (g, None))(x, w),
        (4, 3),
        (3,),
    ),
}


@pytest.mark.parametrize("slices", [1, 2])
@pytest.mark.parametrize("name", CASES)
def test_a_function_matches_autograd(name, slices):
    case, *shapes = CASES[name]
    assert_function_matches(case, shapes, slices)


def test_a_backward_may_write_to_a_buffer():
    def keep(ctx, x, total):
        ctx.total = total
        return x * 1

    def tally(ctx, gradient):
        ctx.total += gradient.abs().sum()
        return gradient / ctx.total, None

    (model := nn.Linear(4, 3)).register_buffer("total", torch.ones(()))
    assert_matches_autograd(model, lambda m, x: weighed(function(keep, tally)(m(x), m.total)), table(4)[:1])


def dirty(ctx, x):
    ctx.mark_dirty(x)
    return x.mul_(2)


REFUSED = {
    "Python reads a value": function(lambda _, x: x * 1, lambda _, g: g if g.sum() > 0 else -g),
    "`item`": function(lambda _, x: x * 1, lambda _, g: g * (g > 0).sum().item()),
    "`numpy`": function(lambda _, x: torch.from_numpy(x.detach().numpy() * 2), lambda _, g: g),
    "in-place change": function(dirty, lambda _, g: g),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_cannot_be_recorded_is_refused(reason):
    with pytest.raises(Unsupported, match=reason):
        bound(nn.Linear(4, 3), lambda model, x: weighed(REFUSED[reason](model(x))), table(4)[:1])


def test_runs_with_other_numbers_in_their_backward_get_other_plans():
    def loss(model, x, y, slope):
        return (model[2](Spike.apply(model[0](x), slope)) - y).square().mean()

    for run in short(mlp, loss=loss, grid={"lr": [0.01], "slope": [1.0, 9.0]}, engine="native"):
        assert_losses(run.losses, loop(loss=lambda *x, run=run: loss(*x, run.config["slope"]))[1])


def test_a_backward_that_reads_changing_state_follows_it():
    def train(how, **options):
        settings = {"scale": 1.0}
        scaled = function(lambda _, x: x * 1, lambda _, g: g * settings["scale"])

        def hook(model):
            settings["scale"] *= -0.9

        return how(loss=lambda m, x, y: (m[2](scaled(m[0](x))) - y).square().mean(), after_step=hook)

    assert_losses(train(short)[0].losses, train(loop)[1])
