"""A call that has no rule goes to PyTorch, and the rest of the plan stays."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import linalg, nn
from torch.overrides import handle_torch_function, has_torch_function

from stagebench import InputError
from stagebench_kernels.errors import Unsupported
from tests.native.harness import assert_function_matches, bound, weighed
from tests.training.plain import assert_losses, assert_states, line_of, loop, mlp, mse, short, table


def definite(x):
    return x.mT @ x + torch.eye(x.shape[-1])


def second_derivative(x, w):
    (slope,) = torch.autograd.grad(linalg.slogdet(definite(x @ w))[1].sin(), w, create_graph=True)
    return slope


def ctc(x, w):
    scores = (x @ w).log_softmax(-1).transpose(0, 1)
    labels = (x.detach()[:, :2, 0] > 0).long() + 1
    return F.ctc_loss(scores, labels, torch.full((len(x),), x.shape[1]), labels[:, 0])


# Each with the shapes of its arguments.
CALLS = {
    "a spectrum": (lambda x, w: torch.fft.rfft(x @ w).abs(), (4, 3), (3, 8)),
    "a filter": (
        lambda x, w: torch.fft.irfft(torch.fft.rfft(x) * torch.view_as_complex(w).conj()),
        (4, 8),
        (5, 2),
    ),
    "a conjugate": (lambda x: torch.fft.ifft(torch.fft.fft(x).conj()).angle().cos(), (4, 6)),
    "solve": (lambda x, w: linalg.solve(definite(w), x.T).T.tanh(), (4, 3), (5, 3)),
    "one result of two": (lambda x: linalg.eigh(definite(x)).eigenvalues, (4, 5, 3)),
    "one operand twice": (lambda x: linalg.solve(*[definite(x)] * 2) + linalg.inv(definite(x)), (4, 3)),
    "pooling in 3-D": (
        lambda x, w: F.max_pool3d(F.conv3d(x, w).relu(), 2),
        (4, 2, 4, 4, 4),
        (3, 2, 2, 2, 2),
    ),
    "after channels last": (lambda x, w: torch.fft.rfft2(F.conv2d(x, w)).real, (4, 2, 5, 5), (3, 2, 2, 2)),
    "CTC": (ctc, (4, 6, 3), (3, 4)),
    "a second derivative": (second_derivative, (4, 3), (3, 2)),
    "in place": (lambda x: (x * 1).i0_(), (4, 3)),
    "doubles without a gradient": (lambda x: x @ linalg.inv(definite(x.detach().double())).float(), (4, 3)),
    "tensors of a measured number": (
        lambda x: x * torch.full_like(x, m := x.sum().item()) - torch.tensor(m),
        (4, 3),
    ),
    "a large count": (lambda x: x * (float((x > 0).sum() + 2**30) - 2**30), (4, 3)),
    "an empty operand": (lambda x: x * linalg.det(x[:0, :0]), (4, 3)),
    "a measured scale": (
        lambda x: x / max(math.sqrt(x.var().item()), 0.1) + float(x.mean().detach()),
        (4, 3),
    ),
}


@pytest.mark.parametrize("slices", [1, 2])
@pytest.mark.parametrize("name", CALLS)
def test_a_call_matches_autograd(name, slices):
    function, *shapes = CALLS[name]
    assert_function_matches(function, shapes, slices, tolerance=1e-4)


def overridable(x):
    if has_torch_function((x,)):
        return handle_torch_function(overridable, (x,), x)
    return x * 2


REFUSED = {
    "random draw": lambda x: x * torch.poisson(x.detach().abs()),
    "write in place": lambda x: torch.embedding_renorm_(x * 1, torch.arange(2), 0.1, 2.0),
    "max_norm": lambda x: F.embedding(torch.arange(2), x * 1, max_norm=10.0),
    "sparse": lambda x: F.embedding(torch.arange(2), x, sparse=True),
    "this view": lambda x: x.as_strided((2, 2), (1, 1)),
    "shape depends on the data": lambda x: x.sum() * x.nonzero(),
    "`repeat_interleave`": lambda x: x.repeat_interleave((x[:, 0] > 0).long(), 0),
    "`overridable`": overridable,
    "torch.float64": lambda x: torch.fft.fft(x).abs().double(),
    "Python reads a value": lambda x: x * round(x.sum().item()),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_call_that_cannot_be_served_is_refused(reason):
    with pytest.raises(Unsupported, match=reason):
        bound(nn.Linear(4, 3), lambda model, x: weighed(REFUSED[reason](model(x))), table(4)[:1])


def spectral(model, x, y):
    return torch.fft.rfft(model(x) - y).abs().mean()


def test_runs_on_several_threads_train_as_a_plain_loop():
    runs = short(data=table(20), loss=spectral, seeds=range(4), epochs=30, threads=2)
    for run in runs:
        assert run.engine == "native"
        assert_losses(run.losses, loop(data=table(20), loss=spectral, seed=run.seed, epochs=30)[1], 1e-3)
    assert short(data=table(20), loss=spectral, seeds=[3], epochs=30, threads=1)[0].losses == runs[3].losses


def counting():
    model = mlp()
    model.register_buffer("margin", torch.full((2,), 19.5))
    return model


def test_an_error_at_a_later_step_is_the_users():
    def loss(model, x, y):
        linalg.cholesky(model.margin.sub_(1).diag())  # unused
        return mse(model, x, y)

    with pytest.raises(InputError, match=line_of(__file__, "unused")):
        short(counting, loss=loss, epochs=10, engine="native")


def test_an_error_that_the_step_catches_takes_its_path():
    def loss(model, x, y):
        try:
            return linalg.cholesky(model.margin.sub_(1).diag()).sum() * mse(model, x, y)
        except linalg.LinAlgError:
            model.margin.fill_(100)
            return mse(model, x, y)

    [run], (model, losses) = short(counting, loss=loss, epochs=10), loop(counting, loss=loss, epochs=10)
    assert run.engine == "native"
    assert_losses(run.losses, losses)
    assert_states(run.model, model)


def test_a_value_that_python_keeps_rules_native_out():
    """The record is not broken by the first batch, so no trial shows a change."""

    def loss(model, x, y):
        model.record = max(model.record, x.abs().max().item())
        return mse(model, x, y) * model.record

    def make_model():
        model = mlp()
        model.record = 5.0
        return model

    x, y = table()
    x[-1] = 10
    [run], (model, losses) = short(make_model, (x, y), loss), loop(make_model, (x, y), loss)
    assert_losses(run.losses, losses)
    assert run.model.record == model.record == 10
