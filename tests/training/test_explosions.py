"""A mistake stays a mistake, also in a step that makes NaN and masks it."""

import pytest
import torch

from stagebench import InputError
from tests.training.plain import mse, short, table


def masking(model, x, y):
    return mse(model, x, torch.where(y > 0, y.log(), 0.0))


@pytest.mark.parametrize(
    ("slip", "message"),
    [
        (lambda model, x: model.haed(x), "AttributeError"),
        (lambda model, x: model(x).view(3, 3), "invalid for input"),
        (lambda model, x: {}["gain"], "KeyError"),
    ],
)
def test_a_mistake_in_a_later_stage(engine, slip, message):
    def procedure(run):
        run.train(2)
        run.set(loss=lambda model, x, y: masking(model, x, y) + slip(model, x))
        run.train()

    with pytest.raises(InputError, match=message):
        short(loss=masking, procedure=procedure, engine=engine)


def test_a_mistake_on_the_short_batch(engine):
    with pytest.raises(InputError, match="invalid for input"):
        short(data=table(20), loss=lambda m, x, y: masking(m, x, y) + m(x).view(8, 2).sum(), engine=engine)
