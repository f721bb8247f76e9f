"""A mistake in the user's code or data is reported with their own line, before the long work."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from stagebench_kernels.errors import InputError
from tests.training.plain import assert_losses, line_of, loop, mse, short, table


class Misshapen(nn.Linear):
    def forward(self, x):
        return super().forward(x[:, 1:])  # wrong shape


def classify(model, x, y):
    return F.cross_entropy(model(x), y)  # classify


def per_sample(model, x, y):  # per sample
    return (model(x) - y).square().sum(1)


def regress(model, x, y):  # regress
    return F.mse_loss(model(x), y)


def misspelt(*arguments):
    return torch.nothing  # misspelt


def assert_reported(where, message, **options):
    steps = []
    with pytest.raises(InputError, match=rf"{line_of(__file__, where)}: .*{message}"):
        short(**{"after_step": lambda model: steps.append(0), **options})
    assert not steps


@pytest.mark.parametrize(
    "role", ["make_model", "data", "loss", "optimizer", "schedule", "after_step", "procedure"]
)
def test_an_exception(engine, role):
    assert_reported("misspelt", "AttributeError.*nothing", engine=engine, **{role: misspelt})


def test_a_wrong_shape(engine):
    assert_reported("wrong shape", "8x3 and 4x2", make_model=lambda: Misshapen(4, 2), engine=engine)


def test_a_loss_that_is_no_scalar(engine):
    assert_reported(
        "per sample", r"must be a scalar, but has the shape \[8\]", loss=per_sample, engine=engine
    )


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda model, x, y: mse(model, x, y).item(), "must return a scalar tensor, not float"),
        (lambda model, x, y: mse(model, x, y).detach(), "does not depend on any parameter"),
        (lambda model, x: model(x).sum(), "takes 2 positional arguments but 3 were given"),
    ],
)
def test_a_loss_of_the_wrong_kind(engine, loss, message):
    with pytest.raises(InputError, match=rf"test_mistakes.py:\d+: .*{message}"):
        short(loss=loss, engine=engine)


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("row", [0, 21])
def test_data_that_is_not_finite(engine, value, row):
    x, y = table()
    y[row, 1] = value
    assert_reported(
        "regress", rf"data\[1\] holds {value} in row {row}", data=(x, y), loss=regress, engine=engine
    )


@pytest.mark.parametrize("label", [2, -1])
def test_a_label_out_of_range_in_a_late_batch(engine, label):
    y = torch.arange(24) % 2
    y[22] = label
    options = {"data": (table()[0], y), "loss": classify, "engine": engine}
    assert_reported("classify", rf"data\[1\] holds {label} in row 22", **options)


def test_marks_of_missing_values_are_no_mistake(engine):
    x, labels = table()[0], torch.arange(24) % 2
    x[9, 2], labels[22] = math.nan, -100

    def loss(model, x, y):
        return classify(model, torch.where(x.isnan(), 0, x), y)

    [run] = short(data=(x, labels), loss=loss, engine=engine)
    assert_losses(run.losses, loop(data=(x, labels), loss=loss)[1])


def test_a_last_batch_of_one_that_batch_norm_refuses(engine):
    def normalised(model, x, y):
        return F.mse_loss(model(x), y)  # batch of one

    options = {"make_model": lambda: nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 2)), "data": table(17)}
    with pytest.raises(InputError, match=rf"{line_of(__file__, 'batch of one')}: .*more than 1 value"):
        short(**options, loss=normalised, engine=engine)
