"""Runs that look alike, and differ in some out-of-the-way place, each train as they would alone."""

import collections
import contextvars
import dataclasses
import functools

import pytest
import torch
from torch import nn

from tests.training.plain import assert_losses, loop, mlp, short


class Scaled(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.body, self.scale = mlp().insert(1, nn.BatchNorm1d(8)), scale
        self.register_buffer("drawn", torch.rand(5))
        self.register_buffer("rare", torch.ones(2) + (torch.initial_seed() == 3))

    def forward(self, x):
        return self.body(x) * self.scale(self)


@functools.cache
def remembered(model):
    return 1 + (torch.initial_seed() == 3)


@pytest.mark.parametrize(
    "scale",
    [
        lambda model: torch.arange(1.0, 3.0),
        lambda model: model.drawn.narrow(0, 1, 2),
        lambda model: model.drawn.sum().item(),
        lambda model: model.rare.exp(),
    ],
    ids=["a constant", "a view of a buffer", "a number that differs by seed", "one seed that differs"],
)
def test_each_run_matches_its_plain_loop(scale):
    make_model = functools.partial(Scaled, scale)
    for run in short(make_model, seeds=range(5), engine="native"):
        model, losses = loop(make_model, seed=run.seed)
        assert_losses(run.losses, losses)
        torch.testing.assert_close(run.model.body[1].running_var, model.body[1].running_var)


@dataclasses.dataclass
class Settings:
    factors: tuple[float, ...]


class Labelled(functools.partial):
    pass


def labelled(factor):
    (function := Labelled(abs)).factor = factor
    return function


@pytest.mark.parametrize(
    ("keep", "read"),
    [
        (lambda factor: Settings((factor,)), lambda kept: dataclasses.astuple(kept)[0][0]),
        (lambda factor: collections.deque([0], factor), lambda kept: kept.maxlen),
        (lambda factor: collections.defaultdict(lambda: factor), lambda kept: kept.default_factory()),
        (ValueError, lambda kept: kept.args[0]),
        (labelled, lambda kept: kept.factor),
        (lambda factor: torch.zeros(2, factor)[:, 0], lambda kept: kept.stride(0)),
    ],
    ids=["dataclass", "deque", "defaultdict", "exception", "partial", "stride"],
)
def test_configs_that_differ_in_one_hidden_field(keep, read, engine):
    def make_model(factor):
        kept = keep(factor)
        return Scaled(lambda model: read(kept))

    for run in short(make_model, grid={"lr": 0.01, "factor": [1, 3]}, seeds=range(2), engine=engine):
        make = functools.partial(make_model, run.config["factor"])
        assert_losses(run.losses, loop(make, seed=run.seed)[1])


SCALE = contextvars.ContextVar("scale")


def with_a_cache():
    remembered(model := Scaled(remembered))
    return model


def in_a_context():
    SCALE.set(1 + torch.initial_seed())
    return Scaled(lambda model: SCALE.get())


@pytest.mark.parametrize("make_model", [with_a_cache, in_a_context])
def test_state_inside_objects_that_are_written_in_c(make_model, engine):
    for run in short(make_model, seeds=range(4), engine=engine):
        assert_losses(run.losses, loop(make_model, seed=run.seed)[1])


class Rate(float):
    """As some readers of YAML give."""


def late():
    return 1 + (torch.initial_seed() == 3)


def test_a_number_of_the_users_own_class():
    def make_model():
        rate = Rate(late())
        return Scaled(lambda model: rate)

    for run in short(make_model, seeds=range(4), engine="native"):
        assert_losses(run.losses, loop(make_model, seed=run.seed)[1])


@pytest.mark.parametrize("holder", [lambda rate: functools.cache(lambda: rate), lambda x: Rate(x).__abs__])
def test_updates_that_differ_in_a_hidden_number(holder):
    def optimizer(model):
        made, rate = torch.optim.SGD(model.parameters(), 0.1), holder(0.5 * late())
        made.register_step_post_hook(lambda *_: model[0].weight.data.mul_(rate()))
        return made

    for run in short(optimizer=optimizer, grid={}, seeds=[0, 3], engine="native"):
        assert_losses(run.losses, loop(optimizer=optimizer, seed=run.seed)[1])
