"""Python that reads a tensor, to raise an error or to choose a path, against the plain loop."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from stagebench import InputError
from tests.training.plain import assert_losses, assert_states, line_of, loop, mlp, mse, short, table


def notes(capsys):
    return [line for line in capsys.readouterr().err.splitlines() if line.startswith("stagebench:")]


def marked(*rows, of=84):
    """Ten batches and a short one. The marked rows hold a value that no other does."""
    x, y = table(of)
    x[list(rows), 0] = 9.0
    return x, y


def normed():
    return nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 2))


def shortcut(model, x, y):
    error = (model(x) - y).square().mean(1)
    if (x < 8).all():  # shortcut
        return error.mean()
    return (error * (1 + x[:, 0].abs())).mean()


def assert_as_the_loop(make_model, data, loss, engine="native", plain=(), **options):
    for run in short(make_model, data, loss, **options):
        model, losses = loop(make_model, data, loss, seed=run.seed, **dict(plain))
        assert run.engine == engine
        assert_losses(run.losses, losses)
        assert_states(run.model, model)


@pytest.mark.parametrize(
    "holds",
    [
        lambda h, x: not h.isnan().any(),
        lambda h, x: h.abs().max() < 100,
        lambda h, x: (x > 100).sum().item() == 0,
        lambda h, x: int((x < 100).all()),
        lambda h, x: torch.equal(h, h + 0),
        lambda h, x: 100 not in x,
        lambda h, x: torch.ones(2).sum() == 2 and (h < 100).all(),
        lambda h, x: not torch.rand(()) < 0.0,
    ],
)
def test_a_check_that_always_holds_is_native_without_a_word(holds, capsys):
    def loss(model, x, y):
        h = model(x)
        assert holds(h, x)
        return F.mse_loss(h, y)

    assert_as_the_loop(mlp, table(20), loss)
    assert not notes(capsys)


@pytest.mark.parametrize("rows", [(0,), (30,), (83,), (17, 30, 80)])
def test_pytorch_takes_the_steps_of_another_path(rows, capsys):
    assert_as_the_loop(normed, marked(*rows), shortcut)
    lines = notes(capsys)
    assert len(lines) == (rows != (83,))  # the short batch has a plan of its own
    assert all("PyTorch takes some steps" in each and line_of(__file__, "shortcut") in each for each in lines)


def sgd(model, lr=0.01):
    return torch.optim.SGD(model.parameters(), lr, momentum=0.9, nesterov=True)


def test_another_path_under_an_optimiser_and_a_hook_of_the_users():
    def clamp(model):
        model[0].weight.clamp_(-0.4, 0.4)

    given = {"optimizer": sgd, "after_step": clamp, "epochs": 4}
    assert_as_the_loop(normed, marked(30), shortcut, plain=given, **given)


def test_the_plan_follows_a_path_that_has_become_the_usual_one():
    def loss(model, x, y, progress):
        if progress < 0.25:
            return mse(model, x, y)
        return F.l1_loss(model(x), y)

    # Had PyTorch taken all the later steps, the run would have ended on eager.
    assert_as_the_loop(mlp, table(), loss, plain={"epochs": 40}, epochs=40)


def test_a_path_that_keeps_changing_ends_on_eager(capsys):
    def loss(model, x, y):
        return mse(model, x, y) * (1 + int(x[:, 0].argmax()))  # varies

    assert_as_the_loop(mlp, table(160), loss, "eager", plain={"epochs": 4}, epochs=4)
    assert f"changes from step to step (tests/training/{line_of(__file__, 'varies')})" in notes(capsys)[-1]


def test_state_that_only_the_other_path_changes_is_kept():
    def make_model():
        model = mlp()
        model.gain = 1.0
        return model

    def loss(model, x, y):
        if (x > 8).any():
            model.gain *= 2
        return model.gain * mse(model, x, y)

    assert_as_the_loop(make_model, marked(30), loss)
    assert short(make_model, marked(30), loss)[0].model.gain == 4


def test_a_check_that_fails_raises_the_users_error():
    def loss(model, x, y):
        if (x > 8).any():
            raise ValueError("not standardised")  # raises
        return mse(model, x, y)

    with pytest.raises(InputError, match=f"{line_of(__file__, 'raises')}.*not standardised"):
        short(mlp, marked(30), loss)


def test_a_run_that_explodes_into_a_check_has_diverged(capsys):
    def loss(model, x, y):
        h = model(x)
        return -torch.distributions.Normal(h, h.exp()).log_prob(y).mean()

    sound, exploded = short(mlp, table(), loss, optimizer="sgd", grid={"lr": [0.01, 1e30]})
    assert (sound.diverged, exploded.diverged) == (False, True)
    assert {sound.engine, exploded.engine} == {"native"}
    assert not notes(capsys)


def test_a_run_is_the_same_alone_and_among_runs_on_other_paths():
    def loss(model, x, y):
        gain = 2.0 if model[0].weight[0, 0] > 0 else 1.0
        return gain * mse(model, F.dropout(x, 0.2), y)

    together = short(mlp, table(), loss, seeds=range(4))
    assert len({bool(run.model[0].weight[0, 0] > 0) for run in together}) == 2
    for run in together:
        np.testing.assert_array_equal(run.losses, short(mlp, table(), loss, seeds=[run.seed])[0].losses)


def test_a_tossed_coin_is_left_to_pytorch(capsys):
    def loss(model, x, y):
        return mse(model, -x if torch.rand(()) < 0.1 else x, y)

    assert_as_the_loop(mlp, table(), loss, "eager")
    assert "Python branches on a random draw" in notes(capsys)[0]


def test_a_rare_path_that_hangs_on_a_draw_keeps_its_chance(capsys):
    def loss(model, x, y):
        error = mse(model, x, y)
        return error + (1000 if torch.rand(()) + 0 * error > 0.95 else 0)

    [run] = short(mlp, table(), loss, epochs=40)
    assert_losses(run.losses, loop(mlp, table(), loss, epochs=40)[1])
    assert max(run.losses) > 1000
    assert "depends on random draws" in notes(capsys)[-1]
